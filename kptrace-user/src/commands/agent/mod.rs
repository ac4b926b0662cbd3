//! What runs on a node when a client starts it through the API server's exec: a watch that takes
//! orders on stdin, reports on stdout, and ends when its stdin does.

pub mod idle;
mod relay;
pub mod request;
mod speaker;

use std::{
    cell::Cell,
    io::{self, BufRead, Read, Write},
    sync::{Arc, mpsc::SyncSender},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kubernetes::Sources;
use model::{coverage::Coverage, input::Input, net::Protocol, time::Moment};
use output::{Feed, Format, Gate, RuleTraceSwitch, story};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use wire::protocol::{ABANDONED, EDITION, MAX_MESSAGE, Message, Order, PROTOCOL, Request};

use self::{relay::Relay, speaker::Speaker};
use crate::commands::{
    check::{
        agent::{self as check, Prober},
        aspects, mtu,
    },
    watch::{Options, Selected, Session},
    why,
};

/// After tracing has ended, how long the client may take over the last messages.
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);
const QUEUE: usize = 64;

pub async fn run(request: &str, signalled: impl Future<Output = ()>) -> Result<()> {
    say(&Message::Hello { protocol: PROTOCOL, version: env!("CARGO_PKG_VERSION").into(), edition: EDITION })?;
    let request = parse(request)?;
    let _in_use = request.always_relays.then(idle::hold);
    let (mut orders, mut signalled) = (read_orders(&request)?, std::pin::pin!(signalled));
    let (session, prober) = tokio::select! {
        started = start(&request) => started?,
        () = until_dismissed(&mut orders) => return Ok(()),
        () = &mut signalled => return Ok(()),
    };
    let (coverage, mut selected) = (session.coverage.clone(), session.selected.subscribe());
    say(&Message::Coverage(covering(&coverage, &selected.borrow_and_update())))?;
    let protocol = request.probe_protocol();
    let tests_mtu = request.tests_mtu;
    let (asides, speaker) = Speaker::new(request, session.selected.subscribe());
    // The format only chooses the records: each revision of an attempt, and its closing.
    let mut feed = Feed::start_with(Gate::default(), Format::Text, |records| speaker.speak(records))?;
    let (backlog, switch) = (Backlog::default(), feed.rule_trace_switch());
    let stop = async {
        tokio::select! {
            () = obey(&mut orders, &asides, &backlog, &switch, prober.into(), protocol, tests_mtu) => {}
            () = tell_changes(&coverage, &mut selected, &asides) => {}
            () = signalled => {}
        }
        let _ = asides.try_send(Message::Stopped {});
    };
    let traced = session.run(&mut feed, stop, |input| backlog.note(input)).await;
    let sent = timeout(CLIENT_PATIENCE, feed.close()).await.context("the client has stopped reading");
    traced.and(sent?)
}

/// Readies this process to run a command whose output goes to a client.
pub fn prepare_command(request: &str) -> Result<()> {
    let request = parse(request)?;
    request.columns.into_iter().for_each(story::set_terminal_columns);
    Ok(read_orders(&request).map(drop)?)
}

fn parse(request: &str) -> Result<Request> {
    let request: Request = serde_json::from_str(request).context("the request cannot be read")?;
    ensure!(request.protocol == PROTOCOL, "the request is in protocol {}, not {PROTOCOL}", request.protocol);
    Ok(request)
}

async fn start(request: &Request) -> Result<(Session, Prober)> {
    let (mut selection, mut prober) = (request::selection(request), Prober::default());
    if request.is_check {
        let offers;
        (offers, prober) = check::offers(&mut selection).await?;
        say(&Message::Offers(offers))?;
    }
    let mut session = Session::start(Options {
        selection,
        sources: Sources::default(),
        evidence: request::evidence(request),
        has_connections: request.has_connections,
    })
    .await?;
    (session.start.node, session.start.run) = (request.node.clone(), request.run.clone());
    Ok((session, prober))
}

fn say(message: &Message) -> io::Result<()> {
    io::stdout().write_all(&message.to_line())
}

/// The channel closes at the end of stdin. An order that cannot be read is a later version's.
fn read_orders(request: &Request) -> io::Result<mpsc::Receiver<Order>> {
    let ((sender, orders), relay) = (mpsc::channel(QUEUE), Arc::new(Relay::default()));
    if request.relays {
        relay.clone().install(request.always_relays);
    }
    thread::Builder::new().name("orders".into()).spawn(move || {
        let (mut stdin, mut line) = (io::stdin().lock(), Vec::new());
        while stdin.by_ref().take(MAX_MESSAGE as u64).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
            match serde_json::from_slice(&line) {
                Ok(Order::Got { number, piece }) => relay.pass_on(number, piece),
                Ok(order) => _ = sender.blocking_send(order),
                Err(_) => {}
            }
            line.clear();
        }
    })?;
    Ok(orders)
}

/// `None` if the client has gone, whether or not its connection says so.
async fn next_order(orders: &mut mpsc::Receiver<Order>) -> Option<Order> {
    tokio::select! {
        biased;
        order = orders.recv() => order,
        () = sleep_until(Instant::now() + ABANDONED) => None,
    }
}

async fn until_dismissed(orders: &mut mpsc::Receiver<Order>) {
    while next_order(orders).await.is_some_and(|order| !matches!(order, Order::Stop {})) {}
}

/// Runs on the tracing loop's thread, so that a ping is answered only between its cycles.
async fn obey(
    orders: &mut mpsc::Receiver<Order>,
    asides: &SyncSender<Message>,
    backlog: &Backlog,
    switch: &RuleTraceSwitch,
    prober: Arc<Prober>,
    protocol: Protocol,
    tests_mtu: bool,
) {
    while let Some(order) = next_order(orders).await {
        let asides = asides.clone();
        match order {
            Order::Stop {} => return,
            Order::Got { .. } => {}
            Order::TraceRules(is_wanted) => switch.set(is_wanted),
            Order::Ping(echo) => {
                let lag = backlog.lag.get();
                let clock = Timestamp::now().checked_sub(lag).unwrap_or_default();
                // A client that reads too slowly gets fewer answers, and so calls this node slow.
                let _ = asides.try_send(Message::Progress { echo, lag, clock });
            }
            Order::Connect { targets, timeout } => {
                let prober = prober.clone();
                // It may list the Services again, for which tracing must not wait.
                thread::spawn(move || -> Result<()> {
                    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                    let mut probes = runtime.block_on(prober.probe(targets, timeout));
                    if tests_mtu {
                        mtu::add_to(&mut probes);
                    }
                    Ok(asides.send(Message::Connected(probes))?)
                });
            }
            Order::ConnectFrom { pod, targets, timeout } => {
                thread::spawn(move || {
                    let probes = why::connect(protocol, pod, &targets, (timeout, tests_mtu), |probes| {
                        _ = asides.send(Message::Connecting(probes))
                    });
                    asides.send(Message::Connected(probes)).is_ok()
                });
            }
            Order::Describe { number, question } => {
                thread::spawn(move || {
                    asides.send(Message::Described { number, aspects: aspects::answer(&question) }).is_ok()
                });
            }
        }
    }
}

/// Ends only if the client cannot be told, since it would then believe in what is no longer traced.
async fn tell_changes(fixed: &Coverage, selected: &mut watch::Receiver<Selected>, asides: &SyncSender<Message>) {
    let mut told = covering(fixed, &selected.borrow());
    while selected.changed().await.is_ok() {
        let coverage = covering(fixed, &selected.borrow_and_update());
        if coverage != std::mem::replace(&mut told, coverage.clone())
            && asides.try_send(Message::Coverage(coverage)).is_err()
        {
            return log::error!("the client is too far behind");
        }
    }
    std::future::pending().await
}

/// Of a Service's addresses, only this node's endpoints matter to a merge, and the others may be many.
fn covering(fixed: &Coverage, selected: &Selected) -> Coverage {
    let addresses = &fixed.addresses | &selected.onward;
    selected.narrow(Coverage { ports: selected.asked.ports.clone(), addresses, ..fixed.clone() })
}

/// How far the reading of the kernel's events is behind them.
#[derive(Default)]
struct Backlog {
    latest: Cell<Option<Moment>>,
    lag: Cell<Duration>,
}

impl Backlog {
    fn note(&self, input: &Input) {
        match input {
            Input::Packet(event) => self.latest.set(Some(event.time)),
            Input::Handshake(handshake) => self.latest.set(Some(handshake.last_seen())),
            Input::Tick(_) => self.lag.set(self.latest.take().map_or(Duration::ZERO, |time| host::now().since(time))),
            _ => {}
        }
    }
}
