//! `kptrace explain`.

use std::{
    io::{self, BufWriter, Write},
    net::IpAddr,
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Result, bail};
use client::explain::{Cluster, Explanation, Saved, file, saved};
use engine::predict::{Doubt, Outside, Prediction, Syn};
use kubernetes::{Snapshot, Sources};
use model::net::{Family, Protocol};
use output::{ignore_closed_pipe, story::Look};

use super::{here, values};

const WITHOUT_SERVICES: &str = "Services are known only from kube-proxy's rules, so one whose rules are missing looks like none. --kubeconfig or --services tells more.";

#[derive(clap::Args)]
pub struct Explain {
    /// The port that the client asks for
    #[arg(long, value_name = "N", value_parser = values::port)]
    port: u16,
    /// The client's protocol
    #[arg(long, value_name = "NAME", value_parser = values::protocol(), ignore_case = true, default_value = "tcp")]
    protocol: Protocol,
    /// Use the saved output of `iptables-save` or `nft list ruleset` (`-` for stdin) in place of this node; needs no
    /// root, and may be given several times
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    rules: Vec<PathBuf>,
    /// The client's address [default: any that is not a pod's or the node's]
    #[arg(long, value_name = "ADDRESS")]
    from: Option<IpAddr>,
    /// The address that the client asks for [default: the node's main address]
    #[arg(long, value_name = "ADDRESS")]
    to: Option<IpAddr>,
    /// Ask about IPv6, where no address says so
    #[arg(short = '6', long)]
    ipv6: bool,
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,

    #[command(flatten)]
    sources: Sources,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// The path, cause and fix of each branch
    Text,
    /// An attempt's record for each branch, one a line
    Json,
}

impl Explain {
    pub async fn run(self) -> Result<ExitCode> {
        let asked = self.family();
        // A dump may be any node's, so it is not set beside whatever cluster this machine knows.
        let no_api = self.sources.no_api || !self.rules.is_empty();
        let (server, file) = Sources { no_api, ..self.sources.clone() }.find().await?;
        let addresses = if no_api { Vec::new() } else { here::addresses()? };
        let snapshot = Snapshot::of(server.and_then(Result::ok), file, &addresses).await;
        let cluster = Cluster::new(&snapshot);
        let gap = match (snapshot.gap(), &snapshot.catalog) {
            (Some(gap), _) => Some(format!("kptrace {gap}.")),
            (None, None) if self.rules.is_empty() => Some(WITHOUT_SERVICES.into()),
            (None, _) => None,
        };
        tokio::task::spawn_blocking(move || self.predict(asked, cluster, gap)).await?
    }

    /// `gap` says what is not known of the Services.
    fn predict(&self, asked: Option<Family>, cluster: Cluster, gap: Option<String>) -> Result<ExitCode> {
        let (out, look) = (&mut BufWriter::new(io::stdout().lock()), Look::for_stdout());
        let written =
            match (!self.rules.is_empty()).then(|| file::read(&self.rules, self.protocol, self.port)).transpose()? {
                Some(Saved::Fragment(fragment)) => match self.output {
                    Format::Text => fragment.write_text(look, out),
                    Format::Json => fragment.write_json(out),
                },
                Some(Saved::Dump(dump)) => {
                    let has_ipv4 = dump.tables.iter().any(|table| table.may_see(Family::Ipv4));
                    let family = asked.unwrap_or(if has_ipv4 { Family::Ipv4 } else { Family::Ipv6 });
                    self.explain(&saved(self.protocol, dump, cluster), family, gap, look, out)?
                }
                None => self.explain(
                    &here::rules(cluster, self.protocol, self.port)?,
                    asked.unwrap_or(Family::Ipv4),
                    gap,
                    look,
                    out,
                )?,
            };
        ignore_closed_pipe(written.and_then(|()| out.flush())).map(|()| ExitCode::SUCCESS)
    }

    /// Exits as for any bad usage if the flags disagree.
    fn family(&self) -> Option<Family> {
        let addresses = self.from.into_iter().chain(self.to).map(Family::of);
        let mut families = addresses.chain(self.ipv6.then_some(Family::Ipv6));
        let first = families.next()?;
        if families.any(|other| other != first) {
            let message = "--from, --to and --ipv6 must agree on IPv4 or IPv6\n";
            clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, message).exit();
        }
        Some(first)
    }

    /// The outer error is that nothing can be said, and the inner that it cannot be written.
    fn explain(
        &self,
        outside: &Outside,
        family: Family,
        gap: Option<String>,
        look: Look,
        out: &mut dyn Write,
    ) -> Result<io::Result<()>> {
        let syn = Syn { port: self.port, family, from: self.from, to: self.to };
        let (paths, doubt) = match outside.predict_syn(syn) {
            Prediction::Judged(paths) => (paths, None),
            Prediction::CannotJudge { reason, possible } => (possible, Some(reason)),
        };
        let next = match &doubt {
            Some(Doubt::MissingRules(_) | Doubt::NoRules(Family::Ipv4)) => {
                format!("Save all of the node's rules with `{}`.", file::HOW_TO_SAVE)
            }
            Some(Doubt::NoRules(Family::Ipv6)) => "Save them with `ip6tables-save`.".into(),
            Some(Doubt::Undecided(_)) if self.from.is_none() || self.to.is_none() => {
                format!("--from and --to may settle it, and `kptrace watch --port {}` will.", self.port)
            }
            Some(Doubt::OtherProxy(proxy)) => proxy.advice.into(),
            Some(Doubt::NoAddress(_)) => "Name one with --to.".into(),
            Some(Doubt::Unprintable(_)) => "Add the output of `nft list ruleset` with another --rules.".into(),
            Some(Doubt::Misprint(_)) => {
                "Run `kptrace explain` on the node, where it reads the rules from the kernel, or save \
                                         them with the iptables of kube-proxy's own container."
                    .into()
            }
            _ => format!("`kptrace watch --port {}` is needed, on the node.", self.port),
        };
        if let Some(doubt) = doubt.as_ref().filter(|_| paths.is_empty()) {
            bail!("cannot say what becomes of the {}: {doubt}. {next}", self.protocol.request());
        }
        let limits: Vec<_> = outside.limits(syn).into_iter().chain(gap).collect();
        let explanation = Explanation { paths: &paths, doubt: doubt.as_ref(), limits: &limits, next: &next };
        Ok(match self.output {
            Format::Text => explanation.write_text(look, out),
            Format::Json => explanation.write_json(out),
        })
    }
}
