//! A named eBPF program on a device's tcx ingress, as Cilium attaches them. Needs Linux 6.6.
//!
//! `tc` neither attaches nor lists such programs, so this uses the system call.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use anyhow::{Context, Result};

use serde::Deserialize;

use super::plan::Node;
use crate::host::Host;

/// It drops what arrives on a device for a port.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub node: Node,
    name: String,
    device: String,
    port: u16,
}

const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_ATTACH: i32 = 8;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_TCX_INGRESS: u32 = 46;
const TCX_PASS: i32 = 0;
const TCX_DROP: i32 = 2;

/// The opcode, the registers (the source in the high half), the jump's length and the constant.
#[repr(C)]
struct Instruction(u8, u8, i16, i32);

fn instructions(port: u16) -> [Instruction; 7] {
    [
        Instruction(0xbf, 0x16, 0, 0),        // r6 = r1, where packet loads look for the packet
        Instruction(0x28, 0, 0, 36),          // r0 = the destination port, after Ethernet and IPv4
        Instruction(0x15, 0, 2, port.into()), // if r0 == the port, skip two
        Instruction(0xb7, 0, 0, TCX_PASS),
        Instruction(0x95, 0, 0, 0),
        Instruction(0xb7, 0, 0, TCX_DROP),
        Instruction(0x95, 0, 0, 0),
    ]
}

#[repr(C)]
#[derive(Default)]
struct Load {
    program_type: u32,
    length: u32,
    instructions: u64,
    license: u64,
    log_version_and_flags: [u32; 6],
    name: [u8; 16],
}

#[repr(C)]
struct Attach {
    device: u32,
    program: i32,
    attach_type: u32,
}

impl Program {
    /// The program lasts as long as the device.
    pub fn attach(&self, host: &Host) -> Result<()> {
        let device = host.sh(&format!("cat /sys/class/net/{}/ifindex", self.device))?.trim().parse()?;
        let instructions = &instructions(self.port);
        let mut name = [0; 16];
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        let load = Load {
            program_type: BPF_PROG_TYPE_SCHED_CLS,
            length: instructions.len() as u32,
            instructions: instructions.as_ptr() as u64,
            license: c"MIT".as_ptr() as u64,
            name,
            ..Load::default()
        };
        let descriptor = bpf(BPF_PROG_LOAD, &load).context("cannot load the tcx program")?;
        // SAFETY: The kernel has just made this descriptor, so nothing else owns it.
        let program = unsafe { OwnedFd::from_raw_fd(descriptor) };
        let attach = Attach { device, program: program.as_raw_fd(), attach_type: BPF_TCX_INGRESS };
        host.in_network(|| {
            bpf(BPF_PROG_ATTACH, &attach).map(drop).context("cannot attach to tcx, which needs Linux 6.6")
        })
    }
}

fn bpf<T>(command: i32, attributes: &T) -> io::Result<i32> {
    // SAFETY: With no log buffer, these two commands only read, and they check every address.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
