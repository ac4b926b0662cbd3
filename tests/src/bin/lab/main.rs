//! The lab's command line. `cargo xtask` installs what it needs and then runs it.

mod bench;
mod demo;
mod exec;
mod manual;
mod picture;
mod up;

use std::{net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Parser;
use kptrace_lab::{
    client::{Dial, Sees},
    host::holder,
    runner,
    scenario::{self, Scenario},
    server::Server,
};
use libtest_mimic::Arguments;

/// A Kubernetes cluster in network namespaces.
#[derive(Parser)]
#[command(name = "lab")]
enum Command {
    /// Bring a lab up and keep it until Ctrl-C.
    Up(up::Up),
    /// Run a command on a host of a lab that is up.
    Exec(exec::Exec),
    /// Check, without kptrace, that each scenario's client sees what the scenario says.
    Faults { filter: Option<String> },
    /// Watch the kptrace named by $KPTRACE explain a broken node, without Kubernetes.
    Demo,
    /// Print the rules that kube-proxy writes, for the demo to load.
    Rules {
        #[arg(long)]
        ipv6: bool,
    },
    /// Print what each scenario expects on each kernel of the virtual machine.
    Table,
    /// Print a picture of the TUI of the kptrace named by $KPTRACE, as SVG.
    Picture,
    /// Run each symptom with the kptrace named by $KPTRACE, and put its output into the manual.
    Manual,
    /// Measure the kptrace named by $KPTRACE.
    Bench { filter: Option<String> },
    /// Connect, and say what happened. Run it on a host of the lab.
    Connect {
        to: SocketAddr,
        #[arg(long, default_value_t = 0)]
        source_port: u16,
        /// Send a datagram, as a DNS query.
        #[arg(long)]
        udp: bool,
        /// Seconds to wait for the handshake, and again for the greeting.
        #[arg(long, default_value_t = 4)]
        timeout: u64,
        /// How many connections to make, one after the other.
        #[arg(long, default_value_t = 1)]
        count: u16,
    },
    /// Greet every client with a name. Run it on a host of the lab.
    Serve(Server),
    #[command(hide = true)]
    Hold { host: String },
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Up(up) => up.run()?,
        Command::Exec(exec) => return exec.run(),
        Command::Faults { filter } => {
            let trials = scenario::trials(Scenario::check_fault)?;
            return Ok(runner::run(Arguments { filter, ..Arguments::default() }, trials));
        }
        Command::Demo => demo::run()?,
        Command::Manual => manual::refresh()?,
        Command::Table => print!("{}", scenario::table()?),
        Command::Picture => print!("{}", picture::draw()?),
        Command::Rules { ipv6 } => print!("{}", demo::record_rules(if ipv6 { "ip6tables" } else { "iptables" })?),
        Command::Bench { filter } => bench::run(filter.as_deref())?,
        Command::Connect { to, source_port, udp, timeout, count } => {
            let (limit, mut code) = (Duration::from_secs(timeout), ExitCode::SUCCESS);
            for _ in 0..count {
                let saw = Dial { to, source_port, udp: udp.then(Default::default) }.connect(limit, limit)?.saw;
                println!("{saw:?}");
                if !matches!(saw, Sees::Greeting(_)) {
                    code = ExitCode::FAILURE;
                }
            }
            return Ok(code);
        }
        Command::Serve(server) => server.serve()?,
        Command::Hold { .. } => holder::hold()?,
    }
    Ok(ExitCode::SUCCESS)
}
