//! Has the kernel verify the programs, once they are tied to their maps.
//!
//! aya has no netfilter program type. For a tracepoint it needs a parse of all the kernel's
//! BTF and verifies one program at a time, which together would take most of the time for starting.

use std::{error::Error, fmt, io, os::fd::OwnedFd, thread};

use aya_obj::{
    Object,
    generated::{BPF_ALU64, BPF_CALL, BPF_JMP, BPF_PSEUDO_KFUNC_CALL},
};
use kptrace_ebpf::layout::CAST_HELPER;

use super::syscall::{self, ProgramKind};

/// Points the programs' casts at the kernel's function. Without one they are never reached.
pub fn link_casts(object: &mut Object, function: Option<u32>) {
    const BPF_MOV: u32 = 0xb0;
    let instructions = object.functions.values_mut().flat_map(|function| &mut function.instructions);
    for call in instructions.filter(|it| (u32::from(it.code), it.imm) == (BPF_JMP | BPF_CALL, CAST_HELPER)) {
        match function {
            Some(id) => {
                call.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
                call.imm = id as i32;
            }
            None => (call.code, call.imm) = ((BPF_ALU64 | BPF_MOV) as u8, 0),
        }
    }
}

/// Gives a result for each of `programs`, in their order.
pub fn load_all(object: &Object, programs: &[(&str, ProgramKind)]) -> Vec<io::Result<OwnedFd>> {
    thread::scope(|scope| {
        let loaders: Vec<_> =
            programs.iter().map(|&(name, kind)| scope.spawn(move || load(object, name, kind))).collect();
        loaders
            .into_iter()
            .map(|loader| loader.join().unwrap_or_else(|_| Err(io::Error::other("the loader crashed"))))
            .collect()
    })
}

fn load(object: &Object, name: &str, kind: ProgramKind) -> io::Result<OwnedFd> {
    let program = object.programs.get(name).ok_or(io::ErrorKind::NotFound)?;
    let instructions = &object.functions[&program.function_key()].instructions;
    syscall::load_program(name, kind, instructions, &mut []).map_err(|error| {
        let mut log = vec![0; 1 << 20];
        let _ = syscall::load_program(name, kind, instructions, &mut log);
        let log = model::text::from_c(&log);
        log::info!("the verifier's log for {name}:\n{log}");
        if log.lines().any(withholds_kernel_memory) { io::Error::other(Lockdown) } else { error }
    })
}

/// Every kernel that kptrace runs on has that helper, and withholds it only under lockdown. The file that says
/// so is seldom mounted in a container.
fn withholds_kernel_memory(line: &str) -> bool {
    (line.starts_with("unknown func") || line.contains("cannot use helper")) && line.contains("bpf_probe_read")
}

#[derive(Debug)]
pub struct Lockdown;

impl fmt::Display for Lockdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            "kernel lockdown is in confidentiality mode, as on Talos, which forbids BPF programs to read the kernel's \
             memory. Boot with lockdown=integrity. Until then, explain and ports need no BPF",
        )
    }
}

impl Error for Lockdown {}
