//! Has the kernel verify the programs and attaches none, since detaching a hook has side effects.

use anyhow::{Context, Result};
use aya_obj::Object;

use super::{
    Networks, OBJECT, Options, TRACEPOINTS, TunnelPorts, create_maps, kernel::Kernel, programs, refusal,
    syscall::ProgramKind,
};
use crate::net::Namespace;

/// Fails if the tracepoints' programs are refused. Inside is whether the netfilter programs are taken.
pub fn verify(kernel: &Kernel) -> Result<Result<()>> {
    let tunnel_ports = &TunnelPorts { vxlan: Vec::new(), geneve: Vec::new() };
    let options = Options { namespace: Namespace(1), networks: &Networks::default(), tunnel_ports, hooks: true };
    let mut object = Object::parse(OBJECT)?;
    let _maps = create_maps(&mut object, kernel, &options, false)?;
    let kinds = kernel.tracepoint_types.map(ProgramKind::Tracepoint);
    let mut wanted: Vec<_> = TRACEPOINTS.iter().map(|(name, _)| *name).zip(kinds).collect();
    wanted.push(("kpt_hook_enter", ProgramKind::Netfilter));
    let mut loaded = programs::load_all(&object, &wanted).into_iter();
    for ((_, name), program) in TRACEPOINTS.iter().zip(&mut loaded) {
        program.map_err(|error| refusal(kernel, name, &error))?;
    }
    Ok(loaded.try_for_each(|program| program.map(drop)).context("the kernel refuses netfilter programs"))
}
