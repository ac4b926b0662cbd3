//! Writes the answer for people: the verdict, a line for each connection, each fault's story, and who is at fault.

use std::{cmp::Reverse, collections::BTreeMap};

use anstyle::{AnsiColor, Style};
use model::{
    check::State,
    report::Report,
    text::{self, printable},
};
use output::story::{Look, hanging};

use super::{Answer, answer::Blame, judge::Try};
use crate::check::plugin::with_code;

const MAX_STORIES: usize = 3;
const MAX_NODES: usize = 12;
const MAX_NOTES: usize = 8;

pub fn text(answer: &Answer, look: Look) -> String {
    let rows = if answer.node_ports.is_some() { by_node(answer, look) } else { by_source(&answer.tries, look) };
    let mut parts = vec![labelled(answer.state, &answer.summary, look), rows];
    parts.extend(answer.blames.iter().take(MAX_STORIES).map(|blame| story(blame, look)));
    if answer.state == State::Ok && answer.node_ports.is_none() {
        let first = answer.tries.iter().find_map(|it| it.report.as_ref());
        parts.extend(first.map(|report| (heading(report, look) + &look.story(report)).trim_end().to_owned() + "\n"));
    }
    let rest = answer.blames.iter().skip(MAX_STORIES).map(|blame| ("Also", with_code(&blame.verdict)));
    let unknown = answer
        .tries
        .iter()
        .map(|it| &it.verdict)
        .chain(answer.node_ports.iter().flat_map(|it| &it.cells).map(|it| &it.verdict));
    let unknown = unknown.filter(|it| it.state == State::Unknown).take(1).map(|it| ("Unknown", it.summary.clone()));
    let absent = answer.absent.iter().take(MAX_NOTES).map(|node| ("Not seen", node.reason.clone()));
    let limits = answer.limits.iter().take(MAX_NOTES).map(|limit| ("Limit", limit.clone()));
    let notes = rest.take(MAX_NOTES).chain(unknown).chain(absent).chain(limits);
    parts.push(notes.map(|(label, words)| hanging(&format!("{label:9}"), &words, look.width)).collect());
    let culprits: Vec<_> = answer.blames.iter().filter_map(Blame::name).collect();
    if !culprits.is_empty() {
        parts.push(hanging("At fault ", &text::list(culprits), look.width));
    }
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn labelled(state: State, words: &str, look: Look) -> String {
    let colour = match state {
        State::Ok => AnsiColor::Green,
        State::Critical => AnsiColor::Red,
        State::Warning | State::Unknown => AnsiColor::Yellow,
    };
    let label = state.to_string();
    hanging(&format!("{label:9}"), words, look.width).replacen(
        &label,
        &look.paint(colour.on_default().bold(), &label),
        1,
    )
}

fn by_source(tries: &[Try], look: Look) -> String {
    let column = tries.iter().map(|it| it.plan.destination.to_string().len()).max().unwrap_or(0);
    let of_source = |tries: &[Try]| {
        let title = look.paint(Style::new().bold(), &format!("From {}", tries[0].plan.source)) + "\n";
        let row = |it: &Try| {
            labelled(it.verdict.state, &format!("{:column$}  {}", it.plan.destination.to_string(), words(it)), look)
        };
        title + &tries.iter().map(row).collect::<String>()
    };
    tries.chunk_by(|one, next| std::sync::Arc::ptr_eq(&one.plan.source, &next.plan.source)).map(of_source).collect()
}

/// "pod db-1 on master2, 0.4 ms".
fn words(it: &Try) -> String {
    let (address, pod) = it.server();
    let server = pod.map(ToString::to_string).or((address != it.plan.destination).then(|| address.to_string()));
    let who = match (it.plan.endpoint.is_none() && it.plan.service.is_some(), server) {
        _ if it.is_stale() => Some("an old endpoint".into()),
        (true, Some(server)) => Some(format!("the Service → {server}")),
        (true, None) => Some("the Service".into()),
        (false, server) => server,
    };
    let probe = it.probe.as_ref();
    let time = probe.and_then(|it| it.handshake).map(|time| format!("{:.1} ms", time.as_secs_f64() * 1000.0));
    let end = probe.and_then(|it| it.failure.clone()).or(time.filter(|_| it.verdict.state != State::Unknown));
    let end = end.into_iter().chain(probe.and_then(|it| it.mtu).map(|mtu| format!("MTU {}", mtu.passed)));
    let code = it.code().map(|code| format!(" [{code}]")).unwrap_or_default();
    Vec::from_iter(who.into_iter().chain(end)).join(", ") + &code
}

fn by_node(answer: &Answer, look: Look) -> String {
    let mut nodes = BTreeMap::<_, Vec<&Try>>::new();
    answer.tries.iter().for_each(|it| nodes.entry(&it.plan.source.node).or_default().push(it));
    let worst = |tries: &[&Try]| tries.iter().map(|it| it.verdict.state).max().unwrap_or(State::Ok);
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_key(|(_, tries)| Reverse(worst(tries)));
    let row = |(node, tries): &(_, Vec<&Try>)| {
        let answered = tries.iter().filter(|it| it.probe.as_ref().is_some_and(|probe| probe.failure.is_none())).count();
        let from = if tries.iter().any(|it| it.plan.source.pod.is_some()) { "pods on " } else { "" };
        labelled(
            worst(tries),
            &format!("from {from}{node}: {answered} of {} answered", text::count(tries.len(), "connection")),
            look,
        )
    };
    let more = (nodes.len() > MAX_NODES)
        .then(|| format!("{:9}--output json has {} more nodes.\n", "", nodes.len() - MAX_NODES));
    let node_ports =
        answer.node_ports.iter().map(|grid| labelled(grid.state, &format!("NodePorts: {}", grid.summary), look));
    nodes.iter().take(MAX_NODES).map(row).chain(more).chain(node_ports).collect()
}

fn heading(report: &Report, look: Look) -> String {
    let route = if report.hops.is_empty() { String::new() } else { format!("  [{}]", printable(&report.route())) };
    format!("{}{route}\n", look.headline(report))
}

fn story(blame: &Blame, look: Look) -> String {
    let mut words: String = blame.report.iter().map(|report| heading(report, look) + &look.path(report)).collect();
    words += &match &blame.verdict.cause {
        Some(cause) => look.cause(cause, blame.report.as_ref().and_then(|report| report.rule.as_ref())),
        None => look.labelled("Why", &blame.verdict.summary),
    };
    let notes = blame.report.iter().flat_map(|it| &it.notes).map(|note| &note.summary);
    words.extend(notes.chain(&blame.policies).map(|sentence| look.labelled("Note", sentence)));
    words.extend(blame.others.iter().map(|verdict| look.labelled("Also", &with_code(verdict))));
    words + &look.fix(&blame.fix)
}
