//! The command line.

mod check;
mod doctor;
mod elsewhere;
mod explain;
mod generate;
#[cfg_attr(not(target_os = "linux"), path = "not_linux.rs")]
mod here;
mod nodes;
mod ports;
mod replay;
mod selection;
mod signals;
mod values;
mod watch;
mod why;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use host::logging;
use wire::protocol::locate;

use self::elsewhere::{Errand, OnNodes, Place};

/// Explains why traffic to a Kubernetes Service fails, and how to fix it.
#[derive(Parser)]
#[command(name = "kptrace", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Say more on stderr; -vv adds every packet event
    #[arg(short, long, action = ArgAction::Count, global = true, help_heading = "Options")]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Say why a pod cannot reach a Service, or with no names, what is at fault in the cluster
    Why(why::Why),
    /// Trace connection attempts live, and explain each that fails
    Watch(watch::Watch),
    /// Show recordings again; needs no root and no cluster
    Replay(replay::Replay),
    /// Say what the rules would do to a SYN from outside, with no traffic
    Explain(OnNodes<explain::Explain>),
    /// Say who owns each port on this node
    Ports(OnNodes<ports::Ports>),
    /// Test whether the NodePorts work, for monitoring
    Check(check::Check),
    /// Print the DaemonSet that keeps an agent ready on each node
    Manifest(nodes::Manifest),
    /// Serve a client that has started this through the API server
    #[command(hide = true)]
    Agent(nodes::Agent),
    /// Say what this kernel and these permissions allow, and what to change
    Doctor(OnNodes<doctor::Doctor>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages, for packagers
    #[command(hide = true)]
    ManualPages { directory: PathBuf },
    /// Keep the netfilter hooks of a watch until no NFQUEUE would lose a packet by their removal
    #[command(hide = true, name = here::UNHOOK)]
    Unhook,
    /// Tell a client where a name leads from a pod of this node
    #[command(hide = true, name = locate::COMMAND)]
    Locate { question: String },
}

/// The outputs of a command that looks once and ends.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Listing {
    /// For people
    Text,
    /// One object a line
    Json,
}

pub fn run() -> ExitCode {
    // Its help then shows the command as it is typed.
    let plugin = nodes::is_kubectl_plugin().then(|| std::ffi::OsString::from("kubectl kptrace"));
    let arguments = plugin.clone().into_iter().chain(std::env::args_os().skip(plugin.iter().len()));
    let (cli, matches) = match parse(arguments) {
        Ok(parsed) => parsed,
        Err(error) if error.use_stderr() && is_asked_for("check") => return check::refuse_usage(&error),
        Err(error) if error.use_stderr() && is_asked_for("why") => return why::refuse_usage(&error),
        Err(error) => error.exit(),
    };
    let failure = match cli.command {
        Command::Check(_) | Command::Why(_) => model::check::State::Unknown.exit_status().into(),
        _ => ExitCode::FAILURE,
    };
    logging::init(cli.verbose);
    execute(cli.command, &matches).unwrap_or_else(|error| {
        logging::say(&format!("error: {error:#}"));
        failure
    })
}

/// Whether the command line, which may not parse, asks for this command. No flag before a command takes a value.
fn is_asked_for(command: &str) -> bool {
    std::env::args_os()
        .skip(1)
        .find(|word| !word.as_encoded_bytes().starts_with(b"-"))
        .is_some_and(|word| word == command)
}

fn parse(
    arguments: impl IntoIterator<Item: Into<std::ffi::OsString> + Clone>,
) -> clap::error::Result<(Cli, ArgMatches)> {
    let matches = Cli::command().try_get_matches_from(arguments)?;
    Ok((Cli::from_arg_matches(&matches)?, matches))
}

/// Runs `here`, unless `place` names a cluster's nodes.
async fn look(place: Place, matches: &ArgMatches, here: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    match Errand::of(place, &Cli::command(), matches)? {
        Some(errand) => errand.run().await,
        None => here.await,
    }
}

fn execute(command: Command, matches: &ArgMatches) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match command {
        Command::Check(check) => Ok(runtime.block_on(check.run())),
        Command::Why(why) => Ok(runtime.block_on(why.run())),
        Command::Locate { question } => here::locate(&question),
        Command::Doctor(OnNodes { command, place }) => runtime.block_on(look(place, matches, here::doctor(command))),
        Command::Completions { shell } => generate::completions(shell),
        Command::ManualPages { directory } => generate::manual_pages(&directory),
        Command::Unhook => here::unhook(),
        Command::Manifest(manifest) => manifest.run().map(|()| ExitCode::SUCCESS),
        Command::Agent(agent) => match here::prepare_command(&agent)? {
            Some(words) => {
                let (cli, matches) = parse(words).unwrap_or_else(|error| error.exit());
                execute(cli.command, &matches)
            }
            None => runtime.block_on(here::agent(agent)).map(|()| ExitCode::SUCCESS),
        },
        Command::Ports(OnNodes { command, place }) => runtime.block_on(look(place, matches, here::ports(command))),
        Command::Explain(OnNodes { command, place }) => runtime.block_on(look(place, matches, command.run())),
        Command::Replay(replay) => runtime.block_on(replay.run()),
        Command::Watch(watch) => runtime.block_on(watch.run()).map(|()| ExitCode::SUCCESS),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_consistent() {
        super::Cli::command().debug_assert();
    }
}
