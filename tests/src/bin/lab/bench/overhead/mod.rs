//! The processor time that each tracer adds to traffic that it is not asked about.
//!
//! One thread is both client and server, so every packet's whole way runs on that thread and no
//! time goes to waking another. That is the worst case for a tracer's share.
//!
//! Other guests of a shared machine slow it by more than any tracer costs, but never speed it up. So
//! the cases take turns at short batches, and each case's sample is its fastest batch.

pub mod established;
mod floor;
mod routes;
mod tracers;

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use anyhow::Result;
use kptrace_lab::{Lab, cluster::Mode, host::Process};
use routes::Route;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tracers::Tracer;

use super::tools::{Spread, cpu_time};

const SAMPLES: usize = 5;
/// In one sample. Each tracer runs once in a round.
const ROUNDS: usize = 3;
/// In one run of a tracer.
const TURNS: usize = 50;
/// In one turn. The first warms the caches.
const BATCHES: usize = 4;

#[derive(Clone, Copy)]
enum Work {
    PingPong,
    Bulk,
    Connections,
}

/// The lowest cost yet of each case.
#[derive(Clone, Default)]
struct Fastest(Vec<f64>);

impl Fastest {
    fn lower_to(&mut self, costs: Vec<f64>) {
        self.0.resize(costs.len(), f64::INFINITY);
        self.0.iter_mut().zip(costs).for_each(|(lowest, cost)| *lowest = lowest.min(cost));
    }
}

pub fn run() -> Result<()> {
    let mut lab = Lab::start(Mode::IptablesNft)?;
    let routes = Route::all(&mut lab)?;
    let mut streams = connect(&routes)?;
    let mut added = vec![vec![Vec::new(); routes.len() * Work::ALL.len()]; Tracer::ALL.len()];
    for _ in 0..SAMPLES {
        let (mut untraced, mut traced) = (Fastest::default(), vec![Fastest::default(); Tracer::ALL.len()]);
        for _ in 0..ROUNDS {
            untraced.lower_to(costs(&routes, &mut streams, &Work::ALL, None)?);
            for (tracer, fastest) in Tracer::ALL.iter().zip(&mut traced) {
                fastest.lower_to(tracer.during(&lab, |process| costs(&routes, &mut streams, &Work::ALL, process))?);
            }
        }
        add_sample(&mut added, traced, &untraced);
    }
    println!("Percent of processor time added, median of {SAMPLES} (quartiles)");
    print(&routes, &Work::ALL, Tracer::ALL.map(Tracer::name).into(), &added);
    Ok(())
}

/// `added` has the percentages of each tracer, for each case.
fn add_sample(added: &mut [Vec<Vec<f64>>], traced: Vec<Fastest>, untraced: &Fastest) {
    for (samples, traced) in added.iter_mut().zip(traced) {
        for ((samples, traced), untraced) in samples.iter_mut().zip(traced.0).zip(&untraced.0) {
            samples.push((traced / untraced - 1.0) * 100.0);
        }
    }
}

fn print(routes: &[Route], works: &[Work], tracers: Vec<String>, added: &[Vec<Vec<f64>>]) {
    for (index, route) in routes.iter().enumerate() {
        let names: Vec<_> = works.iter().map(|work| work.name()).collect();
        println!("\n| {} | {} |\n|---|{}", route.name, names.join(" | "), "---|".repeat(works.len()));
        for (tracer, samples) in tracers.iter().zip(added) {
            let own = &samples[index * works.len()..][..works.len()];
            let cells: Vec<_> = own.iter().map(|samples| Spread::of(samples.clone()).to_string()).collect();
            println!("| {tracer} | {} |", cells.join(" | "));
        }
    }
}

/// The client's and the server's end of a connection on each route.
fn connect(routes: &[Route]) -> Result<Vec<(TcpStream, TcpStream)>> {
    let streams =
        routes.iter().map(|route| route.client.in_network(|| route.echo.connect())).collect::<Result<Vec<_>>>()?;
    streams.iter().try_for_each(|(client, _)| client.set_nodelay(true))?;
    Ok(streams)
}

/// The seconds for a batch of each work on each route, with a share of what the tracer's process uses.
fn costs(
    routes: &[Route],
    streams: &mut [(TcpStream, TcpStream)],
    works: &[Work],
    tracer: Option<&Process>,
) -> Result<Vec<f64>> {
    let mut fastest = vec![vec![Duration::MAX; works.len()]; routes.len()];
    let used = || tracer.map_or(Ok(Duration::ZERO), cpu_time);
    let (used_before, started) = (used()?, Instant::now());
    for _ in 0..TURNS {
        for ((route, (client, server)), fastest) in routes.iter().zip(&mut *streams).zip(&mut fastest) {
            route.client.in_network(|| {
                stay_on_one_processor()?;
                for (work, fastest) in works.iter().zip(fastest) {
                    for _ in 0..BATCHES {
                        *fastest = work.time_batch(route, client, server)?.min(*fastest);
                    }
                }
                Ok(())
            })?;
        }
    }
    let own_share = used()?.saturating_sub(used_before).div_duration_f64(started.elapsed());
    Ok(fastest.concat().iter().map(|time| time.as_secs_f64() * (1.0 + own_share)).collect())
}

fn stay_on_one_processor() -> Result<()> {
    let (allowed, mut only) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).rfind(|&number| allowed.is_set(number)).into_iter().for_each(|number| only.set(number));
    Ok(sched_setaffinity(None, &only)?)
}

fn pass(from: &mut TcpStream, to: &mut TcpStream, bytes: &mut [u8]) -> Result<()> {
    from.write_all(bytes)?;
    Ok(to.read_exact(bytes)?)
}

impl Work {
    const ALL: [Self; 3] = [Self::PingPong, Self::Bulk, Self::Connections];

    fn time_batch(self, route: &Route, client: &mut TcpStream, server: &mut TcpStream) -> Result<Duration> {
        let mut block = vec![0; 60_000];
        let started = Instant::now();
        match self {
            Self::PingPong => {
                (0..8).try_for_each(|_| pass(client, server, &mut [0]).and_then(|()| pass(server, client, &mut [0])))
            }
            Self::Bulk => (0..4).try_for_each(|_| pass(client, server, &mut block)),
            Self::Connections => (0..2).try_for_each(|_| route.echo.connect().map(drop)),
        }?;
        Ok(started.elapsed())
    }

    fn name(self) -> &'static str {
        match self {
            Self::PingPong => "1-byte ping-pong",
            Self::Bulk => "Bulk TCP",
            Self::Connections => "New connections",
        }
    }
}
