//! What a kubelet would change on the machine if it could.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use kptrace_lab::{cluster::kubelets::WANTED_SYSCTLS, host};

const NETWORK: &str =
    "ip -brief link | cut -d ' ' -f 1; nft --stateless list ruleset; cat /proc/net/ip_tables_names || true";
const DIRECTORIES: [&str; 6] =
    ["/etc/cni", "/opt/containerd", "/run/containerd", "/usr/libexec/kubernetes", "/var/lib/kubelet", "/var/log/pods"];

pub fn state() -> Result<String> {
    let sysctls =
        WANTED_SYSCTLS.iter().map(|(path, _)| *path).chain(["net/ipv4/ip_forward", "net/netfilter/nf_conntrack_max"]);
    let mut state: String =
        sysctls.map(|path| format!("{path}: {:?}\n", fs::read_to_string(format!("/proc/sys/{path}")).ok())).collect();
    state.extend(DIRECTORIES.map(|path| format!("{path}: {}\n", Path::new(path).exists())));
    state.extend(fs::read_to_string("/proc/self/mounts")?.split_inclusive('\n').filter(|line| line.contains("cgroup")));
    let network = host::command("sh")?.args(["-ec", NETWORK]).output()?;
    ensure!(network.status.success(), "cannot read the machine's links and rules");
    Ok(state + &String::from_utf8_lossy(&network.stdout))
}
