//! Removing a netfilter hook drops the packets that wait in an NFQUEUE. kptrace must lose none.

use std::{
    collections::{BTreeSet, VecDeque},
    net::{SocketAddr, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kptrace_lab::{
    Lab,
    client::Sees,
    cluster::Mode,
    host::Host,
    network::plan::Node,
    scenario::pattern,
    wait,
    watch::{RECORDING, Watch},
};
use nfq::{Message, Queue, Verdict};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

tests![
    a_reader_at_the_start_keeps_kptrace_out_of_the_hooks,
    an_idle_reader_that_comes_later_makes_it_leave_them,
    a_busy_reader_that_comes_later_loses_nothing,
    nor_with_the_trace_table,
    nor_with_force_hooks,
    nor_by_kill_9,
];

const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 7777);
const HOLD: Duration = Duration::from_millis(500);
const SEND_INTERVAL: Duration = Duration::from_millis(5);
/// At that interval they outlast any wait for kptrace.
const MAX_DATAGRAMS: usize = 10_000;

/// A program that holds each datagram to [`ADDRESS`] for a while, with both ends of that traffic.
struct Reader {
    queue: Queue,
    held: VecDeque<(Instant, Message)>,
    socket: UdpSocket,
    sent: usize,
    received: usize,
}

impl Reader {
    fn start(host: &Host) -> Result<Self> {
        host.sh(&format!("iptables-nft -I INPUT -p udp --dport {} -j NFQUEUE --queue-num 7", ADDRESS.port()))?;
        host.in_network(|| {
            let (mut queue, socket) = (Queue::open()?, UdpSocket::bind(ADDRESS)?);
            queue.bind(7)?;
            queue.set_nonblocking(true);
            socket.set_nonblocking(true)?;
            Ok(Self { queue, held: VecDeque::new(), socket, sent: 0, received: 0 })
        })
    }

    fn step(&mut self) -> Result<()> {
        while let Ok(message) = self.queue.recv() {
            self.held.push_back((Instant::now(), message));
        }
        while let Some((_, mut message)) = self.held.pop_front_if(|(since, _)| since.elapsed() >= HOLD) {
            message.set_verdict(Verdict::Accept);
            self.queue.verdict(message)?;
            while self.socket.recv(&mut [0]).is_ok() {
                self.received += 1;
            }
        }
        thread::sleep(SEND_INTERVAL);
        Ok(())
    }

    /// Keeps the queue busy while `work` runs, and then requires that every datagram arrives.
    fn lose_none_during<T: Send>(&mut self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let send = |this: &mut Self| {
            this.sent += this.socket.send_to(&[0], ADDRESS)?;
            this.step()
        };
        send(self)?;
        let result = thread::scope(|scope| {
            let worker = scope.spawn(work);
            while !worker.is_finished() && self.sent < MAX_DATAGRAMS {
                send(self)?;
            }
            worker.join().expect("the work does not panic")
        })?;
        wait::within(10 * HOLD, "every datagram", || self.step().map(|()| (self.received == self.sent).then_some(())))
            .with_context(|| format!("{} of {} arrived", self.received, self.sent))?;
        Ok(result)
    }
}

fn await_leaving(watch: &mut Watch) -> Result<()> {
    watch.wait_until(|output| {
        let change = output.status("evidence").context("there is no `evidence` record")?;
        pattern::require(&json!({"hooks": false, "rule_trace": false}), change)
    })
}

fn a_reader_at_the_start_keeps_kptrace_out_of_the_hooks() -> Result<()> {
    let lab = Lab::start(Mode::IptablesNft)?;
    Reader::start(lab.master1())?.lose_none_during(|| {
        let watch = Watch::start(lab.master1(), &TRACED_PORT)?;
        let visit = lab.visit_dashboard()?;
        let output = watch.conclude(|output| {
            require_setup(output, &json!({"hooks": false, "rule_trace": false}))?;
            require_one_warning(output, "--force-hooks")?;
            let expected = json!({"outcome": "answered", "cause": null, "dnat": {"port": 8443}});
            require_attempts(output, &[visit.source_port], &expected)
        });
        output.map(drop)
    })
}

/// One attempt is open meanwhile, and one comes after.
fn an_idle_reader_that_comes_later_makes_it_leave_them() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    silence_master1(&mut lab)?;
    let mut watch = Watch::start(lab.master1(), &with_port(&["--write", RECORDING]))?;
    let links = held_ids(watch.process.pid(), "link_id:")?;
    let connect = || anyhow::Ok(lab.connect(Node::Master1.node_port(), &Sees::Timeout)?.source_port);
    let (first, _reader) = thread::scope(|scope| {
        let first = scope.spawn(connect);
        watch.wait_until(|output| output.only_attempt().map(drop))?;
        let reader = Reader::start(lab.master1())?;
        first.join().expect("connecting does not panic").map(|port| (port, reader))
    })?;
    await_leaving(&mut watch)?;
    let hooks: BTreeSet<_> = &links - &held_ids(watch.process.pid(), "link_id:")?;
    ensure!(hooks.len() == 20, "kptrace has given up the links {hooks:?}");
    wait_until_unloaded(lab.master1(), "link", &hooks)?;

    let ports = [first, connect()?];
    let output = watch.conclude(|output| require_attempts(output, &ports, &dropped_by_policy()))?;
    require_one_warning(&output, "NFQUEUE")?;
    output.require_schema()?;
    output.require_same_replay(lab.master1())
}

fn a_busy_reader_that_comes_later_loses_nothing() -> Result<()> {
    end_beside_a_busy_reader(&[], Signal::TERM)
}

fn nor_with_the_trace_table() -> Result<()> {
    end_beside_a_busy_reader(&["--trace-rules"], Signal::TERM)
}

fn nor_with_force_hooks() -> Result<()> {
    end_beside_a_busy_reader(&["--force-hooks"], Signal::TERM)
}

fn nor_by_kill_9() -> Result<()> {
    end_beside_a_busy_reader(&[], Signal::KILL)
}

/// The queue is never empty from before kptrace can notice it until after kptrace has ended.
fn end_beside_a_busy_reader(flags: &[&'static str], signal: Signal) -> Result<()> {
    let host = lone_host()?;
    let mut watch = Watch::start(&host, &with_port(&[&["--no-api"], flags].concat()))?;
    let links = held_ids(watch.process.pid(), "link_id:")?;
    let mut reader = Reader::start(&host)?;
    reader.lose_none_during(|| {
        if flags.contains(&"--force-hooks") {
            thread::sleep(HOLD);
            ensure!(held_ids(watch.process.pid(), "link_id:")? == links, "it has left the hooks");
        } else if signal == Signal::KILL {
            await_leaving(&mut watch)?;
        }
        watch.process.signal(signal)?;
        let (status, said) = (watch.process.wait()?, watch.process.stderr_text());
        ensure!(
            signal == Signal::KILL || status.success() && said.contains("keeps kptrace's hooks"),
            "{status}: {said}"
        );
        Ok(())
    })?;
    wait_until_unloaded(&host, "link", &links)?;
    let running = || host.sh("ps -e -o stat= -o comm= | grep -v ^Z | grep kptrace || true");
    wait::until("the helper to end", || Ok(running()?.is_empty().then_some(())))?;
    ensure!(trace_tables(&host)?.is_empty(), "the trace table was left behind");
    Ok(())
}
