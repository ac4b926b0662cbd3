//! `kptrace why`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use client::{
    names::Name,
    why::{self, Answer, Options, Target},
};
use host::{evidence::Evidence, logging};
use kubernetes::credentials::Credentials;
use model::check::State;
use output::{job_control, story::Look};
use remote::{AgentFlags, Agents, manifest};
use wire::protocol::Request;

use super::{
    Listing,
    check::conclude,
    nodes::{Reach, with_evidence},
    values,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    kptrace why pod/front svc/db -n shop\n  \
    kptrace why deploy/front db.shop:5432\n  \
    kptrace why node/master3 svc/kubernetes-dashboard -n kube-system\n  \
    kptrace why pod/front --dns\n  \
    kptrace why\n\n\
    It connects from inside the source's network, to every endpoint too, and sends nothing but DNS queries.\n\
    Exit status: 0 OK, 1 warning, 2 critical, 3 unknown or bad usage.")]
pub struct Why {
    /// pod/NAME, node/NAME, or a workload such as deploy/NAME [default: sweep the cluster]
    #[arg(requires = "aim")]
    source: Option<Name>,
    /// svc/NAME[:PORT], pod/NAME[:PORT], or HOST:PORT as the source would resolve it
    #[arg(group = "aim")]
    target: Option<Target>,
    /// Test the source's DNS servers, and each pod behind them, in place of a target
    #[arg(long, group = "aim", requires = "source")]
    dns: bool,
    /// Also send each endpoint padded ICMP echoes, to find an MTU black hole
    #[arg(long)]
    mtu: bool,
    /// The namespace of the source and the target [default: the context's]
    #[arg(short, long, value_name = "NS", value_parser = manifest::namespace, requires = "source")]
    namespace: Option<String>,
    // The kernel gives up on a neighbour after three seconds, and only then names that cause.
    /// How long a connection may take
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "4s")]
    timeout: Duration,
    /// How to show the answer
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Listing,
    #[command(flatten)]
    agents: AgentFlags,
    #[command(flatten)]
    credentials: Credentials,
    #[command(flatten)]
    evidence: Evidence,
}

impl Why {
    pub async fn run(self) -> ExitCode {
        job_control::never_stop_for_the_terminal();
        let (output, mut out) = (self.output, Vec::new());
        let answer = match self.ask().await {
            Ok(answer) => answer,
            Err(error) if output == Listing::Json => Answer::new(State::Unknown, format!("{error:#}")),
            Err(error) => {
                logging::say(&format!("error: {error:#}"));
                return State::Unknown.exit_status().into();
            }
        };
        match output {
            // Writing to memory cannot fail.
            Listing::Json => _ = why::json::write(&answer, &mut out),
            Listing::Text => out.extend(why::text::text(&answer, Look::for_stdout()).bytes()),
        }
        conclude(answer.state, &out)
    }

    async fn ask(self) -> Result<Answer> {
        let options = Options {
            timeout: self.timeout,
            request: with_evidence(Request { tests_mtu: self.mtu, ..Request::new() }, &self.evidence),
        };
        let namespace = match self.namespace {
            Some(namespace) => namespace.into(),
            None => self.credentials.namespace().await,
        };
        let asking = async |agents: &mut Agents| match self.source.zip(self.target.or(self.dns.then_some(Target::Dns)))
        {
            Some((source, target)) => why::between(agents, &source, &target, &namespace, options).await,
            None => why::sweep(agents, options).await,
        };
        Reach { credentials: self.credentials, flags: self.agents, nodes: Vec::new() }.with_agents(asking).await
    }
}

/// clap's own status would mean "critical".
pub fn refuse_usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    State::Unknown.exit_status().into()
}
