//! The `bpf(2)` commands that kptrace makes itself.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_insn, bpf_prog_info, bpf_prog_type};
use model::net::{Family, Hook};

#[derive(Clone, Copy)]
pub enum ProgramKind {
    Netfilter,
    /// With the tracepoint's BTF type.
    Tracepoint(u32),
}

pub fn load_program(name: &str, kind: ProgramKind, instructions: &[bpf_insn], log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    // SAFETY: Every field of the union is plain integers, and all of it is initialised.
    let load = unsafe { &mut attributes.__bindgen_anon_3 };
    (load.prog_type, load.expected_attach_type, load.attach_btf_id) = match kind {
        ProgramKind::Netfilter => {
            (bpf_prog_type::BPF_PROG_TYPE_NETFILTER as u32, bpf_attach_type::BPF_NETFILTER as u32, 0)
        }
        ProgramKind::Tracepoint(id) => {
            (bpf_prog_type::BPF_PROG_TYPE_TRACING as u32, bpf_attach_type::BPF_TRACE_RAW_TP as u32, id)
        }
    };
    load.insns = instructions.as_ptr() as u64;
    load.insn_cnt = instructions.len() as u32;
    load.license = c"Dual MIT/GPL".as_ptr() as u64;
    for (to, from) in load.prog_name[..15].iter_mut().zip(name.bytes()) {
        *to = from as _;
    }
    if !log.is_empty() {
        (load.log_level, load.log_buf, load.log_size) = (1, log.as_mut_ptr() as u64, log.len() as u32);
    }
    // SAFETY: The pointers outlive the call, which returns a new descriptor.
    unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn link_netfilter_program(program: BorrowedFd, family: Family, hook: Hook, priority: i32) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    // SAFETY: As above. The attributes hold no pointers, and the call returns a new descriptor.
    unsafe {
        let link = &mut attributes.link_create;
        link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        link.attach_type = bpf_attach_type::BPF_NETFILTER as u32;
        let netfilter = &mut link.__bindgen_anon_3.netfilter;
        (netfilter.pf, netfilter.hooknum, netfilter.priority) = (family.number().into(), hook as u32, priority);
        bpf(bpf_cmd::BPF_LINK_CREATE, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub fn link_tracepoint_program(program: BorrowedFd) -> io::Result<OwnedFd> {
    let mut attributes = zeroed();
    attributes.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: The attributes hold no pointers, and the call returns a new descriptor.
    unsafe { bpf(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// # Safety
///
/// `map` must be an array whose values have the size of `value`.
pub unsafe fn set_only_value(map: BorrowedFd, value: &[u8]) -> io::Result<()> {
    let (mut attributes, index) = (zeroed(), 0u32);
    // SAFETY: The union is plain integers. The key and the value outlive the call, and have the map's sizes.
    unsafe {
        let element = &mut attributes.__bindgen_anon_2;
        (element.map_fd, element.key) = (map.as_raw_fd() as u32, &raw const index as u64);
        element.__bindgen_anon_1.value = value.as_ptr() as u64;
        bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attributes).map(drop)
    }
}

/// The verifier takes the values of a frozen map for constants.
pub fn freeze(map: BorrowedFd) -> io::Result<()> {
    let mut attributes = zeroed();
    attributes.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    // SAFETY: The attributes hold no pointers.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut attributes).map(drop) }
}

pub fn program_info(program: BorrowedFd) -> io::Result<bpf_prog_info> {
    // SAFETY: `bpf_prog_info` is plain integers. It outlives the call, which is told its size.
    unsafe {
        let mut info: bpf_prog_info = std::mem::zeroed();
        let mut attributes = zeroed();
        attributes.info.bpf_fd = program.as_raw_fd() as u32;
        attributes.info.info = &raw mut info as u64;
        attributes.info.info_len = size_of::<bpf_prog_info>() as u32;
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attributes)?;
        Ok(info)
    }
}

fn zeroed() -> bpf_attr {
    // SAFETY: The union is plain integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
///
/// Every pointer in `attributes` must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: The caller vouches for the pointers.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
