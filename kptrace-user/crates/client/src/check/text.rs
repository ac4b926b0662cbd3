//! Writes a cluster's checkup: a monitoring plugin's first line, each culprit with its fix, and the table of ports.

use std::collections::{BTreeMap, BTreeSet};

use model::{
    check::{State, Verdict},
    culprit::Culprit,
    text::{self, printable},
};
use output::story::{Look, hanging};

use super::{
    culprits::Blame,
    difference::{Difference, Side},
    grid::Grid,
    plugin::{STATES, with_code, without_bars},
    table,
};

const MAX_CULPRITS: usize = 5;
const MAX_EVIDENCE: usize = 2;
const MAX_NOTES: usize = 6;
const MAX_LINES: usize = 6;
const MARGIN: &str = "         ";

pub fn text(grid: &Grid, look: Look) -> String {
    let mut summary = without_bars(&format!("NODEPORTS {} - {}", grid.state, printable(&grid.summary))) + " |";
    let count = |state| grid.cells.iter().filter(|cell| cell.verdict.state == state).count();
    summary.extend(STATES.map(|state| format!(" {}={}", state.to_string().to_lowercase(), count(state))));
    let groups = alike(&grid.blames);
    let is_shown = |it: &&Difference| {
        let mut shown = groups.iter().take(MAX_CULPRITS).map(|group| group[0]);
        let is_about = |blame: &Blame| blame.verdict.cause.as_ref().is_some_and(|cause| cause.code == it.cause);
        shown.any(|blame| blame.culprit == Culprit::node(&it.failing.node) && is_about(blame))
    };
    let unshown: usize = groups.iter().skip(MAX_CULPRITS).map(Vec::len).sum();
    let more = (unshown > 0).then(|| format!("--output json has {}.\n", text::count(unshown, "more culprit")));
    let notes = [
        notes("UNKNOWN", unjudged(grid), look),
        notes("Absent", grid.absent.iter().map(|node| node.reason.clone()).collect(), look),
        notes("Limit", grid.limits.clone(), look),
    ];
    let parts = (groups.iter().take(MAX_CULPRITS).map(|group| culprit(grid, group, look)).chain(more))
        .chain([table::ports(grid, look)])
        .chain(grid.differences.iter().filter(is_shown).map(|it| difference(it, look)))
        .chain([notes.concat()]);
    let details: String = parts.filter(|part| !part.is_empty()).map(|part| format!("\n{part}")).collect();
    format!("{summary}\n{}", without_bars(&details))
}

/// Nodes or pods with one and the same fault, as after a change that went to many, are explained once.
fn alike(blames: &[Blame]) -> Vec<Vec<&Blame>> {
    let fault = |blame: &Blame| {
        let unnamed = match &blame.culprit {
            Culprit::Node { node } => blame.fix.summary.replace(node.as_str(), ""),
            _ => blame.fix.summary.clone(),
        };
        let code = blame.verdict.cause.as_ref().map(|cause| cause.code);
        (std::mem::discriminant(&blame.culprit), blame.verdict.state, code, unnamed, blame.fix.command.clone())
    };
    let mut groups: Vec<(_, Vec<&Blame>)> = Vec::new();
    for (own, blame) in blames.iter().map(|blame| (fault(blame), blame)) {
        // Two culprits are few enough to be explained in full.
        match groups.iter_mut().find(|(other, _)| *other == own && blames.len() > 2 && blame.others.is_empty()) {
            Some((_, group)) => group.push(blame),
            None => groups.push((own, vec![blame])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

fn culprit(grid: &Grid, group: &[&Blame], look: Look) -> String {
    let Blame { culprit, verdict, fix, others, cells } = group[0];
    let cells = || cells.iter().map(|index| &grid.cells[*index]);
    let ports: BTreeSet<_> = cells().map(|cell| cell.port).collect();
    let through: BTreeSet<_> = cells().map(|cell| &cell.node).filter(|node| *culprit != Culprit::node(node)).collect();
    let (name, reach) = match culprit {
        Culprit::Node { .. } if through.is_empty() => (culprit.to_string(), String::new()),
        Culprit::Node { .. } => {
            let verb = if through.len() == 1 { "fails" } else { "fail" };
            (culprit.to_string(), format!(". {} {verb} through it", text::count(through.len(), "other node")))
        }
        Culprit::Pod(peer) => (peer.to_string(), format!(", on {}", text::count(through.len(), "node"))),
        _ => (culprit.to_string(), format!(", on {}", text::count(through.len(), "node"))),
    };
    let noun = if ports.len() == 1 { "port" } else { "ports" };
    let title = format!("{name} is at fault for {noun} {}{reach}.", text::list(ports));
    let mut lines = hanging(&format!("{:9}", verdict.state.to_string()), &title, look.width);
    let why = |label: &str, verdict: &Verdict| hanging(&format!("{label:9}"), &with_code(verdict), look.width);
    lines += &why("Why", verdict);
    // The first lines repeat the summary in more detail, and the last say what lies behind it.
    let evidence = verdict.cause.as_ref().map_or(&[][..], |cause| &cause.evidence);
    let evidence = &evidence[evidence.len().saturating_sub(MAX_EVIDENCE)..];
    lines.extend(evidence.first().map(|_| hanging("Seen     ", &evidence.join(" "), look.width)));
    lines += &hanging("Fix      ", &fix.summary, look.width);
    // A command is never wrapped or changed, so that it can be pasted. One with a bar is left to the JSON.
    lines.extend(fix.command.iter().filter(|it| !it.contains('|')).map(|it| format!("{MARGIN}  {}\n", printable(it))));
    lines.extend(others.iter().take(MAX_LINES).map(|verdict| why("Also", verdict)));
    if group.len() > 1 {
        lines +=
            &hanging("Likewise ", &format!("{}.", text::list(group[1..].iter().map(|it| &it.culprit))), look.width);
    }
    lines
}

/// The first port of each node that could not be judged, with the nodes of one reason together.
fn unjudged(grid: &Grid) -> Vec<String> {
    let (mut seen, mut nodes) = (BTreeSet::new(), BTreeMap::<_, Vec<_>>::new());
    for cell in grid.cells.iter().filter(|cell| cell.verdict.state == State::Unknown && seen.insert(&cell.node)) {
        nodes.entry((cell.port, &cell.verdict.summary)).or_default().push(&cell.node);
    }
    nodes.into_iter().map(|((port, why), nodes)| format!("{}, port {port}: {why}", text::list(nodes))).collect()
}

fn notes(label: &str, mut notes: Vec<String>, look: Look) -> String {
    if notes.len() > MAX_NOTES + 1 {
        let rest = notes.split_off(MAX_NOTES).len();
        notes.push(format!("--output json has {rest} more."));
    }
    notes.iter().map(|note| hanging(&format!("{label:9}"), note, look.width)).collect()
}

fn difference(difference: &Difference, look: Look) -> String {
    let (failing, working) = (&difference.failing, &difference.working);
    let column =
        [failing, working].map(|side| printable(&side.node).chars().count()).into_iter().max().unwrap_or(0) + 2;
    let margin = |side: &Side| format!("{MARGIN}  {:column$}", printable(&side.node));
    let (port, shared) = (difference.port, text::count(difference.shared_steps, "step"));
    let has_paths = difference.question.is_some();
    let title = match has_paths {
        true => format!(
            "{} fails on port {port} and {} works. After {shared} alike, their paths part:",
            failing.node, working.node
        ),
        false => format!("{} and {} send port {port} to different endpoints.", failing.node, working.node),
    };
    let mut lines = hanging("Differs  ", &title, look.width);
    for side in [failing, working].into_iter().filter(|_| has_paths) {
        let place = side.place.as_ref().map(|place| format!("{place}  ")).unwrap_or_default();
        lines += &hanging(&margin(side), &format!("{place}{}", side.what), look.width);
    }
    let Some(differs) = &difference.differs else {
        return lines + &hanging(MARGIN, "Their rules and settings could not be read.", look.width);
    };
    if differs.is_empty() {
        lines += &hanging(MARGIN, "Nothing differs in the rules and settings that were compared there.", look.width);
    }
    for it in differs {
        let how =
            if it.is_order { "the same lines stand in another order, from these on" } else { "only one of them has" };
        lines += &hanging(MARGIN, &format!("In {}, {how}:", it.subject), look.width);
        for (side, only) in [(failing, &it.only_on_failing), (working, &it.only_on_working)] {
            let rest = (only.len() > MAX_LINES).then(|| format!("and {} more", only.len() - MAX_LINES));
            let shown = only.iter().take(MAX_LINES).chain(&rest);
            lines.extend(shown.map(|line| format!("{}{}\n", margin(side), printable(line))));
        }
    }
    lines
}
