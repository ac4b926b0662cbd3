//! A virtual machine with one of Debian's kernels, in which this same test program runs again.
//!
//! The machine sees its host's files, read-only. etcd and the API server stay on the host, since
//! they take minutes to start under emulation; kube-proxy and all the rest run inside.

mod guest;
mod qemu;

use std::{env, fmt, str::FromStr};

use anyhow::{Result, bail};
pub use guest::{Setting, borrow_control_plane, load_node_modules, loaded_modules};
pub use qemu::{boot, is_wanted};
use serde::Deserialize;

/// Set for the program in the machine.
const INSIDE: &str = "KPTRACE_IN_VM";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Kernel {
    #[serde(rename = "5.10")]
    Linux5_10,
    #[serde(rename = "6.1")]
    Linux6_1,
    #[serde(rename = "6.12")]
    Linux6_12,
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::Linux5_10, Self::Linux6_1, Self::Linux6_12];

    /// That of the virtual machine which this process runs in, if it does.
    pub fn running() -> Result<Option<Self>> {
        if env::var_os(INSIDE).is_none() {
            return Ok(None);
        }
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        release.split('.').take(2).collect::<Vec<_>>().join(".").parse().map(Some)
    }

    pub fn has_netfilter_programs(self) -> bool {
        self >= Self::Linux6_12
    }

    pub fn has_rule_trace(self) -> bool {
        self >= Self::Linux6_1
    }
}

impl FromStr for Kernel {
    type Err = anyhow::Error;

    fn from_str(series: &str) -> Result<Self> {
        match Self::ALL.into_iter().find(|kernel| kernel.to_string() == series) {
            Some(kernel) => Ok(kernel),
            None => bail!("the lab has no kernel {series}"),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Linux5_10 => "5.10",
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
        })
    }
}
