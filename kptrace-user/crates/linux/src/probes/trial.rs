//! Has the kernel verify the programs and attaches none, since detaching a hook has side effects.

use anyhow::Result;
use model::net::Namespace;

use super::{Networks, Options, TunnelPorts, kernel::Kernel, load};

/// Fails if the tracepoints' programs are refused. Otherwise, whether the netfilter programs are taken.
pub fn verify(kernel: &Kernel) -> Result<bool> {
    let tunnel_ports = &TunnelPorts { vxlan: Vec::new(), geneve: Vec::new() };
    let options = Options {
        protocols: &model::net::Protocol::FOLLOWED,
        has_connections: true,
        namespace: Namespace(1),
        networks: &Networks::default(),
        tunnel_ports,
        hooks: true,
    };
    Ok(load(kernel, &options)?.hooks.is_some_and(|programs| programs.is_ok()))
}
