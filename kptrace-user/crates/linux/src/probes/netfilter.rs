//! Links the netfilter programs around each hook.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use anyhow::{Context, Result, bail};
use model::net::{Family, Hook};

use super::syscall;

/// How many kptraces can bracket one hook.
const MAX_NEIGHBOURS: i32 = 64;

/// A program before and after the chains of every hook. Closing the descriptors unlinks them.
pub struct Brackets(pub Vec<OwnedFd>);

impl Brackets {
    pub fn link(enter: OwnedFd, pass: OwnedFd) -> Result<Self> {
        let namespace = File::open(crate::node::namespaces::OWN).context("cannot open this network namespace")?;
        let mut links = Vec::new();
        for family in Family::BOTH {
            for hook in Hook::ALL {
                // The very first and last priorities are the kernel's own.
                links.push(link(pass.as_fd(), family, hook, |step| i32::MAX - step)?);
                links.push(link(enter.as_fd(), family, hook, |step| i32::MIN + step)?);
            }
        }
        // Before 6.6.59 and 6.12 a link does not hold its namespace, so this must be closed last.
        links.push(namespace.into());
        Ok(Self(links))
    }
}

/// A priority that another program has gives EBUSY, so each kptrace steps to a free one.
fn link(program: BorrowedFd, family: Family, hook: Hook, priority: impl Fn(i32) -> i32) -> Result<OwnedFd> {
    for step in 1..=MAX_NEIGHBOURS {
        match syscall::link_netfilter_program(program, family, hook, priority(step)) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            result => return result.with_context(|| format!("cannot link to the {family} {hook} hook")),
        }
    }
    bail!("{MAX_NEIGHBOURS} programs are linked to the {hook} hook already")
}
