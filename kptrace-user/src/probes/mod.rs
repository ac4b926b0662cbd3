//! Loads the kernel programs and reads their events. Nothing is pinned, so the kernel removes all
//! of it when this process ends, however it ends.

mod btf;
mod decode;
mod filter;
pub mod kernel;
mod netfilter;
mod syscall;

use std::{
    collections::HashMap,
    os::fd::{AsFd, AsRawFd, RawFd},
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::{Array, MapData, RingBuf},
    programs::{BtfTracePoint, ProgramError},
};
use aya_log::EbpfLogger;
pub use decode::disguise;
pub use filter::{Destinations, Filter, Networks};
use kptrace_ebpf::selection::Scope;
use smol_str::SmolStr;

use self::{filter::take, kernel::Kernel, netfilter::Brackets};
use crate::{net::Namespace, observation::Sighting};

/// Built from `kptrace-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("kptrace.bpf.o");

/// The drop probe comes first, so that no SYN is followed whose drop would be missed.
const TRACEPOINTS: [(&str, &str); 3] =
    [("kpt_dropped", "kfree_skb"), ("kpt_sent", "net_dev_queue"), ("kpt_received", "netif_receive_skb")];

pub struct Options<'a> {
    pub namespace: Namespace,
    pub networks: &'a Networks,
    pub tunnel_ports: &'a TunnelPorts,
    pub hooks: bool,
}

/// The UDP ports on which tunnel packets are looked into.
pub struct TunnelPorts {
    pub vxlan: Vec<u16>,
    pub geneve: Vec<u16>,
}

pub struct Probes {
    pub filter: Filter,
    events: RingBuf<MapData>,
    lost: Array<MapData, u64>,
    drop_reasons: HashMap<u32, SmolStr>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    brackets: Option<Brackets>,
    ebpf: Ebpf,
}

impl Probes {
    /// Attaches everything, with nothing selected yet.
    pub fn attach(kernel: &Kernel, options: &Options) -> Result<Self> {
        let is_debugging = log::log_enabled!(log::Level::Debug);
        let (ebpf, btf) = std::thread::scope(|scope| {
            let btf = scope.spawn(Btf::from_sys_fs);
            (create_maps(kernel, options, is_debugging), btf.join())
        });
        let mut ebpf = ebpf?;
        let btf = btf.map_err(|_| anyhow!("the reader crashed"))?.context("cannot read the kernel's BTF")?;
        for (name, tracepoint) in TRACEPOINTS {
            let program: &mut BtfTracePoint = ebpf.program_mut(name).context("a program is missing")?.try_into()?;
            program
                .load(tracepoint, &btf)
                .and_then(|()| program.attach())
                .map_err(|error| refusal(kernel, tracepoint, error))?;
        }
        let brackets = options.hooks.then(|| Brackets::attach(&ebpf)).and_then(|attached| {
            attached.inspect_err(|error| log::warn!("{error:#}; going on without seeing inside netfilter's hooks")).ok()
        });
        Ok(Self {
            filter: Filter::new(&mut ebpf, options.networks)?,
            events: take(&mut ebpf, "EVENTS")?.try_into()?,
            lost: take(&mut ebpf, "LOST")?.try_into()?,
            drop_reasons: kernel.drop_reasons.clone(),
            logger: is_debugging.then(|| EbpfLogger::init(&mut ebpf)).transpose()?,
            brackets,
            ebpf,
        })
    }

    pub fn has_hooks(&self) -> bool {
        self.brackets.is_some()
    }

    /// The next sighting, if one is waiting.
    pub fn read(&mut self) -> Option<Sighting> {
        while let Some(event) = self.events.next() {
            if let Some(sighting) = decode::sighting(&event, &self.drop_reasons) {
                return Some(sighting);
            }
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        None
    }

    /// How many events have been lost since the start.
    pub fn lost(&self) -> Result<u64> {
        let mut lost = self.lost.get(&0, 0)?;
        for (name, _) in TRACEPOINTS {
            let program = self.ebpf.program(name).context("a program is missing")?;
            lost += syscall::recursion_misses(program.fd()?.as_fd())?;
        }
        Ok(lost)
    }

    /// Readable when a sighting is waiting.
    pub fn descriptor(&self) -> RawFd {
        self.events.as_raw_fd()
    }
}

fn create_maps(kernel: &Kernel, options: &Options, is_debugging: bool) -> Result<Ebpf> {
    // Before 5.11, maps count against the limit on locked memory. Later kernels need no raise.
    let unlimited = rustix::process::Rlimit { current: None, maximum: None };
    let _ = rustix::process::setrlimit(rustix::process::Resource::Memlock, unlimited);

    let port = |ports: &[u16], index: usize| ports.get(index).copied().unwrap_or(0);
    let scope = Scope {
        namespace: options.namespace.0,
        lists: options.networks.lists_in_use(),
        vxlan_ports: std::array::from_fn(|index| port(&options.tunnel_ports.vxlan, index)),
        geneve_ports: std::array::from_fn(|index| port(&options.tunnel_ports.geneve, index)),
    };
    // At level 0 the verifier removes the logging code.
    let log_level = if is_debugging { u8::MAX } else { 0 };
    EbpfLoader::new()
        .override_global("LAYOUT", bytemuck::bytes_of(&kernel.layout), true)
        .override_global("SCOPE", bytemuck::bytes_of(&scope), true)
        .override_global(aya_log::LEVEL, &log_level, true)
        .load(OBJECT)
        .map_err(|error| {
            log::info!("{error:?}");
            let error = anyhow!(error);
            let cause = error.root_cause().to_string();
            anyhow!("cannot create BPF maps: {}. {FORBIDDEN}", cause.lines().next().unwrap_or_default())
        })
}

const FORBIDDEN: &str = "Kernel lockdown, a seccomp profile or a user namespace can forbid BPF even to root; run kptrace on the node itself";

fn refusal(kernel: &Kernel, tracepoint: &str, error: ProgramError) -> anyhow::Error {
    match error {
        ProgramError::LoadError { io_error, verifier_log } if io_error.raw_os_error() != Some(libc::EPERM) => {
            log::info!("the verifier's log:\n{verifier_log}");
            anyhow!(
                "Linux {} refused the probe for {tracepoint} ({io_error}). With -v kptrace prints the verifier's log, for a bug report",
                kernel.release
            )
        }
        ProgramError::LoadError { io_error, .. } => {
            anyhow!("cannot load the probe for {tracepoint}: {io_error}. {FORBIDDEN}")
        }
        other => anyhow!(other).context(format!("cannot attach to the tracepoint {tracepoint}")),
    }
}
