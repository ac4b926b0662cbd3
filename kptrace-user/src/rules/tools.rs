//! Runs the node's own iptables, `ipset` and `nft`, the only programs that kptrace ever starts for rules.

use std::{
    env, io,
    process::{Command, Stdio},
};

use crate::{facts::rules::Backend, net::Family, text};

/// The name under which this node has a backend's `iptables`: the plain one, if that is it.
pub fn iptables(backend: Backend, family: Family) -> String {
    let plain = if family == Family::Ipv4 { "iptables" } else { "ip6tables" };
    match run(plain, &["--version"]) {
        Ok(version) if version.contains("nf_tables") == (backend == Backend::IptablesNft) => plain.into(),
        _ => backend.program(family),
    }
}

pub fn save(backend: Backend, family: Family, arguments: &[&str]) -> io::Result<String> {
    run(&format!("{}-save", backend.program(family)), arguments).or_else(|error| match error.kind() {
        // Before 1.8 there was one backend, with no suffix.
        io::ErrorKind::NotFound => run(&format!("{}-save", iptables(backend, family)), arguments),
        _ => Err(error),
    })
}

/// One table of iptables-nft, or one of its chains, as a dump. `iptables-nft-save -t` first fetches
/// every table, which takes seconds on a large node, so it is kept for what `-S` refuses to list.
pub fn list(family: Family, table: &str, chain: Option<&str>) -> io::Result<String> {
    let arguments: Vec<_> =
        ["-t", table, "-S"].into_iter().chain(chain.filter(|name| text::is_plain_name(name))).collect();
    let listed = run(&Backend::IptablesNft.program(family), &arguments);
    listed
        .map(|rules| format!("*{table}\n{rules}COMMIT\n"))
        .or_else(|_| save(Backend::IptablesNft, family, &["-t", table]))
}

pub fn run(program: &str, arguments: &[&str]) -> io::Result<String> {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    path.push(":/usr/sbin:/sbin");
    let output = Command::new(program).args(arguments).env("PATH", path).stdin(Stdio::null()).output();
    let output = output.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
