//! Whether a part of the kernel can be used without making the kernel load its module.

use std::{fs, path::Path, sync::OnceLock};

pub struct Module {
    name: &'static str,
    /// One of its functions, by which BTF shows that it is built in.
    function: &'static str,
    is_built_in: OnceLock<bool>,
}

pub static NF_TABLES: Module = Module::new("nf_tables", "nft_do_chain");
pub static NFT_LIMIT: Module = Module::new("nft_limit", "nft_limit_pkts_eval");
pub static XFRM_USER: Module = Module::new("xfrm_user", "xfrm_dump_policy");
pub static TCP_DIAG: Module = Module::new("tcp_diag", "tcp_diag_dump");
pub static UDP_DIAG: Module = Module::new("udp_diag", "udp_diag_dump");

impl Module {
    const fn new(name: &'static str, function: &'static str) -> Self {
        Self { name, function, is_built_in: OnceLock::new() }
    }

    pub fn is_in_kernel(&self) -> bool {
        Path::new("/sys/module").join(self.name).exists() || *self.is_built_in.get_or_init(|| self.find_built_in())
    }

    fn find_built_in(&self) -> bool {
        // A kernel without modules has none to load, and refuses what it lacks.
        if !Path::new("/proc/modules").exists() {
            return true;
        }
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        match fs::read_to_string(format!("/lib/modules/{release}/modules.builtin")) {
            Ok(list) => list.contains(&format!("/{}.ko", self.name)),
            Err(_) => crate::probes::kernel::has_built_in_function(self.function),
        }
    }
}
