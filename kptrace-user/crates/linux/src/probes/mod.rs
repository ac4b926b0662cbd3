//! Loads the kernel programs and reads their events. Nothing is pinned, so the kernel removes all
//! of it when this process ends, however it ends.

mod addresses;
mod backlog;
mod btf;
mod connect;
mod connections;
mod decode;
mod filter;
mod incident;
pub mod kernel;
mod maps;
mod netfilter;
mod programs;
mod syscall;
mod trial;

use std::{
    collections::HashMap,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
};

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, MapData, RingBuf};
use aya_obj::Object;
use kptrace_ebpf::{
    event::lost,
    layout::{ABSENT, Layout},
    selection::Scope,
};
use model::{
    input::Input,
    net::{Namespace, Protocol},
    report::Loss,
    time::Moment,
};
use smol_str::SmolStr;

use self::{
    backlog::Backlog,
    connect::ConnectProbes,
    connections::Connections,
    kernel::{Cast, Kernel},
    maps::Maps,
    netfilter::Brackets,
    syscall::ProgramKind,
};

pub use addresses::address_of;
pub use filter::{Destinations, Filter, Networks};
pub use trial::verify;

/// Built from `kptrace-ebpf` by `cargo xtask ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("kptrace.bpf.o");

/// The drop probe comes first, so that no SYN is followed whose drop would be missed.
const TRACEPOINTS: [(&str, &str); 3] =
    [("kpt_dropped", "kfree_skb"), ("kpt_sent", "net_dev_queue"), ("kpt_received", "netif_receive_skb")];

pub struct Options<'a> {
    pub namespace: Namespace,
    pub protocols: &'a [Protocol],
    /// Whether TCP is followed after its handshake too.
    pub has_connections: bool,
    pub networks: &'a Networks,
    pub tunnel_ports: &'a TunnelPorts,
    pub hooks: bool,
}

/// The UDP ports on which tunnel packets are looked into.
#[derive(Clone)]
pub struct TunnelPorts {
    pub vxlan: Vec<u16>,
    pub geneve: Vec<u16>,
}

pub struct Probes {
    backlog: Backlog,
    pub filter: Filter,
    pub connects: ConnectProbes,
    events: RingBuf<MapData>,
    lost: Array<MapData, u64>,
    selected_at: Array<MapData, u64>,
    closed_up_to: Array<MapData, u64>,
    drop_reasons: HashMap<u32, SmolStr>,
    pub connections: Connections,
    brackets: Option<Brackets>,
    /// Each program with its link.
    tracepoints: Vec<(OwnedFd, OwnedFd)>,
}

impl Probes {
    /// Attaches everything, with nothing selected yet.
    pub fn attach(kernel: &Kernel, options: &Options) -> Result<Self> {
        // All are verified before any is linked: unlinking a hook is not free of side effects.
        let Loaded { mut maps, tracepoints: programs, connects, hooks } = load(kernel, options)?;
        let mut tracepoints = Vec::new();
        for ((_, name), program) in TRACEPOINTS.iter().zip(programs) {
            let link = syscall::link_tracepoint_program(program.as_fd());
            tracepoints.push((program, link.with_context(|| format!("cannot attach to the tracepoint {name}"))?));
        }
        let brackets = hooks.and_then(|programs| {
            let linked = programs.and_then(|(enter, pass)| Brackets::link(enter, pass));
            linked.inspect_err(|error| log::warn!("{error:#}; going on without seeing inside netfilter's hooks")).ok()
        });
        Ok(Self {
            selected_at: maps.take(".data.selected")?.try_into()?,
            closed_up_to: maps.take(".data.closed")?.try_into()?,
            filter: Filter::new(&mut maps, options.networks)?,
            connects: ConnectProbes::attach(&mut maps, connects)?,
            events: maps.take("EVENTS")?.try_into()?,
            lost: maps.take("LOST")?.try_into()?,
            drop_reasons: kernel.drop_reasons.clone(),
            connections: Connections::new(&mut maps)?,
            backlog: Backlog::default(),
            brackets,
            tracepoints,
        })
    }

    pub fn has_hooks(&self) -> bool {
        self.brackets.is_some()
    }

    /// Gives no more packet events from the hooks. Their programs run until the descriptors are closed.
    pub fn leave_hooks(&mut self) -> Vec<OwnedFd> {
        self.brackets.take().map_or_else(Vec::new, |brackets| brackets.0)
    }

    /// The next packet event or failed `connect()`, with its moment, if one is waiting.
    pub fn read(&mut self) -> Result<Option<(Moment, Input)>> {
        loop {
            let decoded = match self.backlog.pop()? {
                Some(record) => decode::input(record, &self.drop_reasons),
                None => {
                    let Some(record) = self.events.next() else { return Ok(None) };
                    decode::input(&record, &self.drop_reasons)
                }
            };
            let Some((time, input)) = decoded else { continue };
            log::debug!("from the probes: {input:?}");
            if self.brackets.is_some() || !matches!(&input, Input::Packet(event) if event.place.is_in_hook()) {
                return Ok(Some((time, input)));
            }
        }
    }

    /// Makes room in the ring buffer for a burst. Unlike a larger ring, this takes memory only while it lasts.
    pub fn drain_ring(&mut self) -> Result<()> {
        while !self.backlog.is_full()
            && let Some(record) = self.events.next()
        {
            self.backlog.push(&record)?;
        }
        Ok(())
    }

    /// What has been lost since the start.
    pub fn lost(&self) -> Result<Loss> {
        let [events, syns, connections] = [lost::EVENTS, lost::SYNS, lost::CONNECTIONS].map(|it| self.lost.get(&it, 0));
        Ok(Loss { events: events?, syns: syns?, connections: connections?, ..Loss::default() })
    }

    /// How often the kernel has skipped a tracepoint's program because it was already running on that CPU.
    pub fn skipped_runs(&self) -> Result<u64> {
        let misses = |(program, _): &(OwnedFd, _)| Ok(syscall::program_info(program.as_fd())?.recursion_misses);
        self.tracepoints.iter().map(misses).sum()
    }

    /// Lets most probes return at once until the next selected SYN. Every attempt that was seen
    /// before `moment` must have closed.
    pub fn rest(&mut self, moment: Moment) -> Result<()> {
        let selected_at = self.selected_at.get(&0, 0)?;
        if Moment(selected_at) < moment {
            self.closed_up_to.set(0, selected_at, 0)?;
        }
        Ok(())
    }

    /// Readable when a packet event is waiting.
    pub fn descriptor(&self) -> RawFd {
        self.events.as_raw_fd()
    }
}

/// Programs that the kernel has verified, and that are attached to nothing yet.
struct Loaded {
    maps: Maps,
    /// In the order of [`TRACEPOINTS`].
    tracepoints: Vec<OwnedFd>,
    /// In the order of [`connect::TRACEPOINTS`].
    connects: Vec<std::io::Result<OwnedFd>>,
    /// The programs for before and after a hook, if they were asked for.
    hooks: Option<Result<(OwnedFd, OwnedFd)>>,
}

/// A kernel may have the cast and still refuse it to a program, which then copies what it reads.
fn load(kernel: &Kernel, options: &Options) -> Result<Loaded> {
    if let Some(cast) = kernel.cast {
        match load_with(Some(cast), kernel, options) {
            Ok(loaded) if !matches!(loaded.hooks, Some(Err(_))) => return Ok(loaded),
            _ => log::info!("the probes cannot read packets in place, and will copy their headers"),
        }
    }
    load_with(None, kernel, options)
}

fn load_with(cast: Option<Cast>, kernel: &Kernel, options: &Options) -> Result<Loaded> {
    let mut object = Object::parse(OBJECT)?;
    let layout = Layout { words_type: cast.map_or(ABSENT, |cast| cast.words_type), ..kernel.layout };
    let maps = create_maps(&mut object, &layout, options)?;
    programs::link_casts(&mut object, cast.map(|cast| cast.function));
    let kinds = kernel.tracepoint_types.into_iter().chain(kernel.connect_types).map(ProgramKind::Tracepoint);
    let mut wanted: Vec<_> =
        TRACEPOINTS.iter().chain(&connect::TRACEPOINTS).map(|(name, _)| *name).zip(kinds).collect();
    if options.hooks {
        wanted.extend(["kpt_hook_enter", "kpt_hook_pass"].map(|name| (name, ProgramKind::Netfilter)));
    }
    let mut loaded = programs::load_all(&object, &wanted).into_iter();
    let named = TRACEPOINTS.iter().zip(&mut loaded);
    let tracepoints = named
        .map(|((_, name), program)| program.map_err(|error| refusal(kernel, name, &error)))
        .collect::<Result<_>>()?;
    let connects = loaded.by_ref().take(connect::TRACEPOINTS.len()).collect();
    let hooks = loaded.next().zip(loaded.next()).map(|(enter, pass)| {
        enter.and_then(|enter| Ok((enter, pass?))).context("the kernel refused a netfilter program")
    });
    Ok(Loaded { maps, tracepoints, connects, hooks })
}

fn create_maps(object: &mut Object, layout: &Layout, options: &Options) -> Result<Maps> {
    // Before 5.11, maps count against the limit on locked memory. Later kernels need no raise.
    let unlimited = rustix::process::Rlimit { current: None, maximum: None };
    let has_memory_limit = rustix::process::setrlimit(rustix::process::Resource::Memlock, unlimited).is_err();

    let port = |ports: &[u16], index: usize| ports.get(index).copied().unwrap_or(0);
    let scope = Scope {
        namespace: options.namespace.0,
        lists: options.networks.lists_in_use(),
        has_tcp: options.protocols.contains(&Protocol::Tcp).into(),
        has_udp: options.protocols.contains(&Protocol::Udp).into(),
        has_connections: options.has_connections.into(),
        vxlan_ports: std::array::from_fn(|index| port(&options.tunnel_ports.vxlan, index)),
        geneve_ports: std::array::from_fn(|index| port(&options.tunnel_ports.geneve, index)),
    };
    let globals = [("LAYOUT", bytemuck::bytes_of(layout)), ("SCOPE", bytemuck::bytes_of(&scope))];
    Maps::create(object, &globals).map_err(|error| {
        log::info!("{error:?}");
        let cause = error.root_cause().to_string();
        let cause = cause.lines().next().unwrap_or_default();
        if has_memory_limit && kernel::charges_locked_memory() {
            return anyhow!(
                "cannot create BPF maps: {cause}. Before Linux 5.11 they count as locked memory, and raising that limit \
                 needs CAP_SYS_RESOURCE. Grant it, or set LimitMEMLOCK=infinity"
            );
        }
        anyhow!("cannot create BPF maps: {cause}. {FORBIDDEN}")
    })
}

const FORBIDDEN: &str = "Kernel lockdown, a seccomp profile or a user namespace can forbid BPF even to root; run kptrace on the node itself";

fn refusal(kernel: &Kernel, tracepoint: &str, error: &std::io::Error) -> anyhow::Error {
    if error.get_ref().is_some_and(|inner| inner.is::<programs::Lockdown>()) {
        return anyhow!("{error}");
    }
    if error.raw_os_error() == Some(libc::EPERM) {
        return anyhow!("cannot load the probe for {tracepoint}: {error}. {FORBIDDEN}");
    }
    anyhow!(
        "Linux {} refused the probe for {tracepoint} ({error}). With -v kptrace prints the verifier's log, for a bug report",
        kernel.release
    )
}
