//! What is watched, with which evidence, and how much has been seen.

use std::collections::BTreeSet;

use jiff::tz::TimeZone;
use model::{report::Loss, text};
use ratatui::{
    style::Style,
    text::{Line, Span},
};

use super::{
    Context,
    theme::{self, ACCENT, BAD, DOUBT, FAINT, GOOD, PLAIN, STRONG, span},
};
use crate::stats::{self, Api, Fate, Snapshot, Tally};

const GAP: &str = "   ";

type Fact = Vec<Span<'static>>;

pub fn lines(context: Context, width: u16) -> Vec<Line<'static>> {
    let tracing = &context.snapshot.tracing;
    let Some(setup) = &tracing.setup else { return vec![span("kptrace: starting", STRONG).into()] };
    let mut first = Line::from(vec![
        span("kptrace:", ACCENT.bold()),
        span(format!(" watching {} to ", setup.protocol_names()), PLAIN),
        span(&setup.selection, STRONG),
        span(" on ", PLAIN),
        span(
            if tracing.nodes.len() > 3 { text::count(tracing.nodes.len(), "node") } else { text::list(&tracing.nodes) },
            STRONG,
        ),
    ]);
    let state = state(context);
    let room = usize::from(width).checked_sub(first.width() + state.iter().map(Span::width).sum::<usize>() + 1);
    let mut counts = counts(context.snapshot);
    let facts = vec![
        fact("Services from", &tracing.services, PLAIN),
        match tracing.api {
            Api::Used => fact("API", "in use", GOOD),
            Api::Unused => fact("API", "not used", PLAIN),
            Api::Lost => fact("API", "lost", BAD.bold()),
        },
        fact("Proxy", setup.proxy_mode.as_deref().unwrap_or("not found"), PLAIN),
        fact("Evidence", setup.evidence(), PLAIN),
    ];
    if !tracing.missing.is_empty() {
        let missing = tracing.missing.iter().map(|(node, problem)| format!("{node} ({problem})"));
        counts.push(fact("Missing", text::list(missing), BAD.bold()));
    }
    match room {
        Some(room) => first.extend([Span::raw(" ".repeat(room + 1))].into_iter().chain(state)),
        None => counts.push(state),
    }
    [vec![first], flow(facts, width), flow(counts, width), Vec::from_iter(culprits(context.snapshot))].concat()
}

/// In a cluster, what to go and mend, the worst first and whatever the filter.
fn culprits(Snapshot { groups, .. }: &Snapshot) -> Option<Line<'static>> {
    let (rows, mut named) = (stats::causes(groups), BTreeSet::new());
    let found = rows.iter().filter_map(|row| Some((row.culprit(groups)?, row.fault(groups)?.code)));
    let words: Vec<_> = found
        .filter(|(culprit, _)| named.insert(*culprit))
        .map(|(culprit, code)| format!("{culprit} ({code})"))
        .collect();
    (!words.is_empty()).then(|| fact("At fault", text::list(words), BAD.bold()).into())
}

fn state(Context { snapshot, view, .. }: Context) -> Fact {
    let (word, style) = match (view.is_paused, snapshot.timeline.is_replay) {
        (true, _) => (" PAUSED ", DOUBT),
        (false, false) => (" LIVE ", GOOD),
        (false, true) if snapshot.is_complete => (" REPLAY ", ACCENT),
        (false, true) => (" READING ", DOUBT),
    };
    let layout = if snapshot.timeline.is_replay { "%F %T " } else { "%T " };
    let time = snapshot.timeline.span.map(|(_, last)| TimeZone::system().to_datetime(last).strftime(layout));
    vec![span(time.map(|time| time.to_string()).unwrap_or_default(), FAINT), span(word, style.reversed().bold())]
}

fn counts(snapshot: &Snapshot) -> Vec<Fact> {
    let tally = Tally::of(&snapshot.groups);
    let count = |name, number, fate| {
        let groups = snapshot.groups.iter().filter(|group| group.key.fate == fate);
        let rate = groups.fold(0.0, |rate, group| rate + snapshot.timeline.rate(&group.history));
        let digits = if rate > 0.0 && rate < 0.1 { 3 } else { usize::from(rate < 100.0) };
        let number = theme::count(number, theme::of_fate(fate).bold());
        vec![span(format!("{name} "), FAINT), number, span(format!(" ({rate:.digits$}/s)"), PLAIN)]
    };
    let lost = snapshot.tracing.lost;
    let facts = [
        Some(count("Answered", tally.answered, Fate::Answered)),
        Some(count("Failed", tally.failed, Fate::Failed)),
        (tally.unknown > 0).then(|| count("Unknown", tally.unknown, Fate::Unknown)),
        Some(fact("Lost", lost, if lost == Loss::default() { PLAIN } else { BAD.bold() })),
    ];
    facts.into_iter().flatten().collect()
}

fn fact(name: &str, value: impl ToString, style: Style) -> Fact {
    vec![span(format!("{name} "), FAINT), span(value, style)]
}

/// As many facts to a line as fit.
fn flow(facts: Vec<Fact>, width: u16) -> Vec<Line<'static>> {
    let mut lines: Vec<Line> = Vec::new();
    for fact in facts.into_iter().map(Line::from) {
        match lines.last_mut().filter(|line| line.width() + GAP.len() + fact.width() <= width.into()) {
            Some(line) => line.extend([Span::raw(GAP)].into_iter().chain(fact)),
            None => lines.push(fact),
        }
    }
    lines
}
