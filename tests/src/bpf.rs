//! Loads the lab's own tiny eBPF programs.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

const BPF_PROG_LOAD: i32 = 5;

/// The opcode, the registers (the source in the high half), the jump's length and the constant.
#[repr(C)]
pub struct Instruction(pub u8, pub u8, pub i16, pub i32);

#[repr(C)]
#[derive(Default)]
struct Load {
    program_type: u32,
    length: u32,
    instructions: u64,
    license: u64,
    log_version_and_flags: [u32; 6],
    name: [u8; 16],
    device: u32,
    attach_type: u32,
}

pub fn load(name: &str, program_type: u32, attach_type: u32, instructions: &[Instruction]) -> io::Result<OwnedFd> {
    let mut load = Load {
        program_type,
        length: instructions.len() as u32,
        instructions: instructions.as_ptr() as u64,
        license: c"MIT".as_ptr() as u64,
        attach_type,
        ..Load::default()
    };
    load.name[..name.len()].copy_from_slice(name.as_bytes());
    open(BPF_PROG_LOAD, &load)
}

/// For a command that makes a descriptor.
pub fn open<T>(command: i32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: The kernel has just made this descriptor, so nothing else owns it.
    call(command, attributes).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn call<T>(command: i32, attributes: &T) -> io::Result<i32> {
    // SAFETY: With no log buffer, the commands that load and attach only read, and they check every address.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
