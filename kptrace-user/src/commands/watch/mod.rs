//! Live tracing: joins the kernel, the node's facts and the cluster to the engine.

mod backlog;
mod lookups;
mod pods;
mod routes;
mod selection;
mod services;

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use engine::{Compactor, DNS_PATIENCE, Engine, PATIENCE};
use host::evidence::Evidence;
use kubernetes::Sources;
use linux::{
    netlink::Socket,
    node::{
        links,
        reachability::{Targets, Unreachable},
    },
    rulebook::Rulebook,
    tracer::{Pace, Tracer},
};
use model::{
    coverage::Coverage,
    facts::{Fact, Need},
    input::{Input, Start},
    net::Protocol,
    report::{Loss, Setup},
};
use output::{Feed, Wish};
use smol_str::format_smolstr;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};

use self::{lookups::Lookups, selection::Known};

pub use selection::{Selected, Selection};

/// The pause between cycles while packets keep coming, which lets them be read in batches.
const CYCLE: Duration = Duration::from_millis(2);
const IDLE: Duration = Duration::from_secs(1);
/// How long the default selection waits for the cluster's NodePorts before it starts with the usual range.
const NODE_PORT_WAIT: Duration = Duration::from_millis(150);
/// How long the start waits for the first reading of the rules' counters, before which no drop can be confirmed, and of the routes.
const FIRST_READING: Duration = Duration::from_millis(250);
/// After a stop, open attempts get their patience to be decided, and this long to be explained.
const LAST_WORDS: Duration = Duration::from_millis(600);
const CLOCK_STEP: jiff::SignedDuration = jiff::SignedDuration::from_millis(100);

pub struct Options {
    pub selection: Selection,
    pub sources: Sources,
    pub evidence: Evidence,
    /// Whether TCP is followed after its handshake too.
    pub has_connections: bool,
}

/// What the other threads tell the tracing loop.
enum Event {
    Fact(Fact),
    Input(Input),
    /// Where knowledge of Services comes from, in words.
    Source(String),
    Selected(Selected),
    Unreachable(Unreachable),
    Failed(anyhow::Error),
}

type Events = mpsc::Sender<Event>;

/// Probes that are attached, with the selection in force.
pub struct Session {
    pub start: Start,
    /// What is in force, as it changes.
    pub selected: watch::Sender<Selected>,
    /// The part of what is looked for that never changes.
    pub coverage: Coverage,
    tracer: Tracer,
    lookups: Lookups,
    cluster: mpsc::Sender<Need>,
    routes: std::sync::mpsc::Sender<Targets>,
    events: mpsc::Receiver<Event>,
    /// What came before there was an engine to tell.
    early: Vec<Input>,
}

impl Session {
    pub async fn start(Options { selection, sources, evidence, has_connections }: Options) -> Result<Self> {
        linux::probes::kernel::require_privileges()?;
        let (sender, mut events) = mpsc::channel(1024);
        let cluster = services::start(sources, selection.clone(), sender.clone())?;
        let node_ports_due = host::now() + NODE_PORT_WAIT;
        // A bad file must be refused before anything is attached, since detaching is not free of effects.
        let mut services = match events.recv().await {
            Some(Event::Source(words)) => words,
            Some(Event::Failed(error)) => return Err(error),
            _ => bail!("the Kubernetes client has crashed"),
        };
        let (has_counted, counting) = oneshot::channel();
        let lookups = Lookups::start(&sender, has_counted)?;
        let (networks, links) =
            (selection.probed_networks(), links::read(&mut Socket::new()).context("cannot list the devices")?);
        let tunnels = links::tunnel_ports(&links);
        let (mut destinations, mut early) = (selection.resolve(&Known::Nothing, &[]), Vec::new());
        let (routes, unreachable) = routes::start(sender.clone())?;
        // A Service's addresses are not known yet.
        if !selection.names_services() {
            let _ = routes.send(destinations.to_reach.clone());
        }
        let has_connections = has_connections && selection.protocols.contains(&Protocol::Tcp);
        let mut tracer = Tracer::attach(&selection.protocols, has_connections, &networks, tunnels.clone(), evidence)?;
        while selection.follows_services() {
            let wait = if selection.can_start_alone() { node_ports_due.since(host::now()) } else { Duration::MAX };
            match timeout(wait, events.recv()).await.ok().flatten() {
                Some(Event::Failed(error)) => return Err(error),
                Some(Event::Input(input)) => {
                    services = "kube-proxy's rules or the --services file, for now".into();
                    early.push(input);
                    continue;
                }
                Some(Event::Unreachable(_)) => continue,
                Some(Event::Selected(selected)) => destinations = selected,
                _ => {}
            }
            break;
        }
        let _ = routes.send(destinations.to_reach.clone());
        let (_, unreachable) = tokio::join!(timeout(FIRST_READING, counting), timeout(FIRST_READING, unreachable));
        tracer.expect_no_route(&unreachable.ok().and_then(Result::ok).unwrap_or_default())?;
        let setup = Setup {
            protocols: selection.protocols.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: tracer.kernel.release.clone(),
            selection: selection.words(),
            ports: selection
                .ports
                .iter()
                .filter(|range| range.start() == range.end())
                .map(|range| *range.start())
                .collect(),
            services,
            hooks: tracer.has_hooks(),
            rule_trace: tracer.has_rule_trace(),
            proxy_mode: Rulebook::default().proxy_mode(),
        };
        let run = format_smolstr!("{:06x}", RandomState::new().hash_one(()) >> 40);
        let start = Start {
            node: host::name(),
            run,
            namespace: tracer.namespace,
            clock: host::clock(),
            setup,
            questions: engine::QUESTIONS,
        };
        tracer.select(&destinations.all())?;
        early.extend((!destinations.pods.is_empty()).then(|| Input::Pods(destinations.pods.clone())));
        let coverage = Coverage {
            protocols: selection.protocols.clone(),
            ports: if selection.follows_services() { selection.ports } else { destinations.asked.ports.clone() },
            addresses: selection.addresses.into_iter().collect(),
            from: networks.from,
            not_from: networks.not_from,
            to: networks.to,
            own: links
                .iter()
                .flat_map(|link| &link.addresses)
                .map(|it| it.addr())
                .filter(|ip| !ip.is_loopback())
                .collect(),
            tunnel_ports: [tunnels.vxlan, tunnels.geneve].concat(),
        };
        let selected = watch::Sender::new(destinations);
        Ok(Self { start, selected, coverage, tracer, lookups, cluster, routes, events, early })
    }

    /// Traces until `stop` or the feed's end. `record` sees every input that the engine does.
    pub async fn run(
        mut self,
        feed: &mut Feed,
        stop: impl Future<Output = ()>,
        mut record: impl FnMut(&Input),
    ) -> Result<()> {
        let (mut compactor, mut engine) = (Compactor::new(&self.start), Engine::new(self.start.clone()));
        // SAFETY: The tracer owns the descriptor, and is dropped after this.
        let ring = unsafe { AsyncFd::register_with_interest(self.tracer.descriptor(), Interest::READABLE)? };
        let (mut stop, mut deadline, mut clock) = (std::pin::pin!(stop), None, self.start.clock);
        let (mut inputs, mut stopped_at) = (std::mem::take(&mut self.early), None);
        let result = loop {
            let mut give = |input| compactor.add(input, &mut |input| tell(&mut engine, &mut record, input));
            inputs.drain(..).for_each(&mut give);
            let pace = match self.tracer.cycle(give) {
                Ok(Pace::Idle) if !compactor.is_empty() => Pace::Busy,
                Ok(pace) => pace,
                Err(error) => break Err(error),
            };
            if engine.is_empty()
                && let Err(error) = self.tracer.rest()
            {
                break Err(error);
            }
            self.ask(engine.needs.drain(..));
            let (records, now) = (feed.offer(engine.records.drain(..)), host::clock());
            if records > 0 {
                inputs.push(Input::Lost {
                    loss: Loss { records, ..Loss::default() },
                    from: now.moment,
                    to: now.moment,
                });
            }
            if clock.timestamp(now.moment).duration_until(now.wall).abs() > CLOCK_STEP {
                clock = now;
                inputs.push(Input::Clock(clock));
            }
            if feed.is_full() || deadline.is_some_and(|deadline| now.moment >= deadline || engine.is_settled()) {
                break Ok(());
            }
            // What came before the stop is still wanted.
            if deadline.is_none() && stopped_at.is_some_and(|moment| self.tracer.has_read_up_to(moment)) {
                let patience =
                    if self.start.setup.protocols.contains(&Protocol::Udp) { DNS_PATIENCE } else { PATIENCE };
                deadline = Some(now.moment + patience + LAST_WORDS);
                inputs.push(Input::Stop);
            }
            let due = engine.next_due().into_iter().chain(self.tracer.next_guard()).min();
            let due = due.map_or(IDLE, |due| due.since(now.moment).clamp(CYCLE / 2, IDLE));
            let pause = async {
                match pace {
                    Pace::Behind => tokio::task::yield_now().await,
                    Pace::Busy => sleep(CYCLE).await,
                    Pace::Idle if deadline.is_some() => sleep(CYCLE).await,
                    Pace::Idle => {
                        _ = timeout(due, ring.readable()).await.map(|ready| ready.map(|mut ready| ready.clear_ready()))
                    }
                }
            };
            let first = tokio::select! {
                biased;
                () = &mut stop, if stopped_at.is_none() => {
                    stopped_at = Some(host::now());
                    None
                }
                wish = feed.next_wish() => match wish {
                    Wish::End => break Ok(()),
                    Wish::TraceRules(is_wanted) => self.tracer.trace_rules(is_wanted).map(Event::Input),
                },
                event = self.events.recv() => event,
                () = pause => None,
            };
            if let Err(error) = self.take_events(first, &mut inputs) {
                break Err(error);
            }
        };
        drop(ring);
        drop(self);
        let mut give = |input| tell(&mut engine, &mut record, input);
        compactor.finish(&mut give);
        inputs.into_iter().for_each(give);
        engine.finish();
        feed.finish_with(engine.records);
        result
    }

    fn ask(&self, needs: impl Iterator<Item = Need>) {
        for need in needs {
            if need.query.topic.is_about_cluster() {
                let _ = self.cluster.try_send(need);
            } else {
                self.lookups.ask(need);
            }
        }
    }

    fn take_events(&mut self, mut next: Option<Event>, inputs: &mut Vec<Input>) -> Result<()> {
        while let Some(event) = next {
            match event {
                Event::Fact(fact) => inputs.push(Input::Fact(fact)),
                Event::Input(input) => inputs.push(input),
                Event::Selected(selected) => {
                    self.tracer.select(&selected.all())?;
                    inputs.extend(
                        (selected.pods != self.selected.borrow().pods).then(|| Input::Pods(selected.pods.clone())),
                    );
                    let _ = self.routes.send(selected.to_reach.clone());
                    self.selected.send_replace(selected);
                }
                Event::Unreachable(unreachable) => self.tracer.expect_no_route(&unreachable)?,
                Event::Failed(error) => return Err(error),
                Event::Source(_) => {}
            }
            next = self.events.try_recv().ok();
        }
        Ok(())
    }
}

fn tell(engine: &mut Engine, record: &mut impl FnMut(&Input), input: Input) {
    if engine.can_use(&input) {
        record(&input);
        engine.feed(input);
    }
}
