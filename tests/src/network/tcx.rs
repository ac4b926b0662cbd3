//! A named eBPF program on a device's tcx ingress, as Cilium attaches them. Needs Linux 6.6.
//!
//! `tc` neither attaches nor lists such programs, so this uses the system call.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

use serde::Deserialize;

use super::plan::Node;
use crate::{
    bpf::{self, Instruction},
    host::Host,
};

/// It drops what arrives on a device for a port.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub node: Node,
    name: String,
    device: String,
    port: u16,
}

const BPF_PROG_ATTACH: i32 = 8;
const BPF_PROG_TYPE_SCHED_CLS: u32 = 3;
const BPF_TCX_INGRESS: u32 = 46;
const TCX_PASS: i32 = 0;
const TCX_DROP: i32 = 2;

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
struct Attach {
    device: u32,
    program: i32,
    attach_type: u32,
}

impl Program {
    /// The program lasts as long as the device.
    pub fn attach(&self, host: &Host) -> Result<()> {
        let device = host.sh(&format!("cat /sys/class/net/{}/ifindex", self.device))?.trim().parse()?;
        let program = bpf::load(&self.name, BPF_PROG_TYPE_SCHED_CLS, 0, &instructions(self.port))
            .context("cannot load the tcx program")?;
        let attach = Attach { device, program: program.as_raw_fd(), attach_type: BPF_TCX_INGRESS };
        host.in_network(|| {
            bpf::call(BPF_PROG_ATTACH, &attach).map(drop).context("cannot attach to tcx, which needs Linux 6.6")
        })
    }
}
