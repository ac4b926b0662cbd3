//! Moves `explain`, `ports` and `doctor` to a cluster's nodes. Each node's agent runs the command as it was typed.

use std::{
    cmp::Reverse,
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, ArgMatches, Args, FromArgMatches, parser::ValueSource};
use host::logging;
use kubernetes::{Sources, credentials::Credentials};
use model::text::{self, printable};
use output::{
    ignore_closed_pipe,
    story::{self, Look},
};
use remote::{Trouble, command::Printed};
use smol_str::SmolStr;
use wire::protocol::Request;

use super::nodes::{Nodes, Reach};

// The flags of a command that looks at one node, and those that say which.
#[derive(Args)]
#[group(skip)]
pub struct OnNodes<T: Args> {
    #[command(flatten)]
    pub command: T,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Args)]
pub struct Place {
    /// Look at this node, through the API server; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Cluster")]
    #[arg(conflicts_with_all = ["all_nodes", "file", "no_api"])]
    node: Vec<SmolStr>,
    #[command(flatten)]
    nodes: Nodes,
}

/// A command, as the nodes are to run it.
pub struct Errand {
    reach: Reach,
    words: Vec<String>,
    is_json: bool,
}

impl Errand {
    /// `None` if the command is for this machine, or for a file.
    pub fn of(place: Place, cli: &clap::Command, matches: &ArgMatches) -> Result<Option<Self>> {
        let (name, matches) = matches.subcommand().context("there is no command")?;
        let is_given = |id| matches.try_contains_id(id).unwrap_or(false);
        if is_given("rules") {
            ensure!(place.node.is_empty() && !place.nodes.all_nodes, "--rules is for a saved dump, not for a cluster");
            return Ok(None);
        }
        let Some(reach) = place.nodes.reach(place.node, &Sources::from_arg_matches(matches)?)? else { return Ok(None) };
        let words = words(cli.find_subcommand(name).context("there is no such command")?, matches);
        Ok(Some(Self { reach, is_json: words.iter().any(|word| word == "--output=json"), words }))
    }

    /// The exit status is the highest of the nodes', and 1 for one that could not be asked.
    pub async fn run(self) -> Result<ExitCode> {
        let request = Request { columns: story::terminal_columns(), ..Request::new() };
        let on_nodes = async |agents: &mut remote::Agents| {
            Ok(remote::command::run(&agents.roster(&self.reach.nodes).await?, &request, &self.words).await)
        };
        let mut answers = self.reach.with_agents(on_nodes).await?;
        let status = |printed: &Result<Printed, Trouble>| printed.as_ref().map_or(1, |printed| printed.status);
        // The odd one out comes first, such as the one node that WOULD DROP.
        let start = |printed: &Result<Printed, Trouble>| {
            printed.iter().flat_map(|it| it.output.split_whitespace().take(2)).collect::<String>()
        };
        let starts: Vec<_> = answers.iter().map(|(_, printed)| start(printed)).collect();
        let twins = |own: String| starts.iter().filter(|other| !self.is_json && **other == own).count();
        answers.sort_by_cached_key(|(_, printed)| (Reverse(status(printed)), twins(start(printed))));
        let mut alike: Vec<(Vec<&SmolStr>, &Printed)> = Vec::new();
        for (node, printed) in answers.iter().filter_map(|(node, printed)| Some((node, printed.as_ref().ok()?))) {
            match alike.iter_mut().find(|(_, other)| !self.is_json && *other == printed) {
                Some((nodes, _)) => nodes.push(node),
                None => alike.push((vec![node], printed)),
            }
        }
        let mut shown = alike.iter().enumerate();
        ignore_closed_pipe(shown.try_for_each(|(index, (nodes, printed))| self.show(nodes, printed, index == 0)))?;
        for (node, printed) in &answers {
            if let Err(trouble) = printed {
                logging::say(&format!("error: {}", trouble.words(node)));
            }
        }
        Ok(answers.first().map_or(0, |(_, printed)| status(printed)).into())
    }

    fn show(&self, nodes: &[&SmolStr], printed: &Printed, is_first: bool) -> io::Result<()> {
        let (out, names) = (&mut io::stdout().lock(), text::list(nodes));
        if !self.is_json {
            let title = Look::for_stdout().paint(anstyle::Style::new().bold().underline(), &format!("On {names}"));
            writeln!(out, "{}{title}", if is_first { "" } else { "\n" })?;
        }
        // An agent's output is text from outside too.
        printed.output.lines().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
        printed.messages.iter().for_each(|message| logging::say(&format!("{names}: {message}")));
        printed.error.iter().for_each(|error| logging::say(&format!("error: {names}: {error}")));
        Ok(())
    }
}

/// The command line again, without the flags that say how to reach the nodes.
fn words(command: &clap::Command, matches: &ArgMatches) -> Vec<String> {
    let local = Credentials::augment_args(Place::augment_args(clap::Command::new("local")));
    let (mut words, mut positional) = (vec![command.get_name().to_owned()], vec!["--".to_owned()]);
    for argument in command.get_arguments().filter(|it| local.get_arguments().all(|own| own.get_id() != it.get_id())) {
        let id = argument.get_id().as_str();
        let is_typed =
            matches.try_contains_id(id).is_ok() && matches.value_source(id) == Some(ValueSource::CommandLine);
        let values =
            is_typed.then(|| matches.get_raw(id)).flatten().into_iter().flatten().map(|it| it.to_string_lossy());
        match (argument.get_long(), argument.get_action()) {
            (None, _) => positional.extend(values.map(String::from)),
            (Some(flag), ArgAction::Set | ArgAction::Append) => words.extend(values.map(|it| format!("--{flag}={it}"))),
            (Some(flag), _) => words.extend(is_typed.then(|| format!("--{flag}"))),
        }
    }
    [words, positional].concat()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn sent(line: &str) -> String {
        let cli = crate::cli::Cli::command();
        let matches = cli.clone().get_matches_from(line.split(' '));
        let (name, matches) = matches.subcommand().unwrap();
        let words = words(cli.find_subcommand(name).unwrap(), matches);
        cli.try_get_matches_from(["kptrace".into()].into_iter().chain(words.clone())).unwrap();
        words.join(" ")
    }

    #[test]
    fn a_node_gets_the_command_without_the_way_to_it() {
        assert_eq!(sent("kptrace ports -A 80,90-95 -ojson --kubeconfig secret"), "ports --output=json -- 80 90-95");
        assert_eq!(sent("kptrace explain --node a,b -6 --port 80 --context c"), "explain --port=80 --ipv6 --");
        assert_eq!(sent("kptrace doctor -A --agent-namespace tracing"), "doctor --");
    }
}
