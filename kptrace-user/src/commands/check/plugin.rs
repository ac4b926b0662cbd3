//! Writes a checkup as monitoring plugins do: a summary first, then the details.

use std::collections::HashSet;

use client::check::plugin::{STATES, with_code, without_bars};
use model::{
    net::Hook,
    report::{Cause, CauseCode},
    text,
};
use output::story::{Look, hanging};

use super::result::{Checkup, PortResult};
use crate::commands::ports::table::findings;

pub fn text(checkup: &Checkup, look: Look) -> String {
    let mut summary = without_bars(&format!("NODEPORTS {} - {}", checkup.state, text::printable(&checkup.summary)));
    if !checkup.results.is_empty() {
        let count = |state| checkup.results.iter().filter(|result| result.verdict.state == state).count();
        summary += " |";
        summary.extend(STATES.map(|state| format!(" {}={}", state.to_string().to_lowercase(), count(state))));
    }
    let mut details: String = checkup.results.iter().map(|result| line(result, look)).collect();
    details += &fixes(checkup, look);
    details.extend(checkup.limits.iter().map(|limit| hanging("Limit    ", limit, look.width)));
    let told: HashSet<_> = checkup.results.iter().map(|result| &result.verdict.summary).collect();
    let notes = checkup.results.iter().flat_map(|result| &result.notes);
    details += &findings(notes.filter(|note| !told.contains(&note.summary)), look);
    format!("{summary}\n{}", without_bars(&details))
}

fn line(result: &PortResult, look: Look) -> String {
    let service = result.service.as_ref().map(|service| format!("{service}: ")).unwrap_or_default();
    let words = format!("{service}{}", with_code(&result.verdict));
    hanging(&format!("{:9}{:<6}", result.verdict.state.to_string(), result.port), &words, look.width)
}

/// That of the first port with each cause, since one fault often takes them all.
fn fixes(checkup: &Checkup, look: Look) -> String {
    let (mut seen, mut words) = (HashSet::new(), String::new());
    let failing = checkup.results.iter().filter(|result| result.verdict.cause.is_some());
    // Clients from outside may be stopped at another place than the node's own connection is.
    let causes = failing.flat_map(|result| {
        let verdicts = [&result.verdict].into_iter().chain(result.paths.iter().flat_map(|path| &path.outside));
        verdicts.filter_map(|verdict| Some((result.port, verdict.cause.as_ref()?)))
    });
    for (port, cause) in causes.filter(|(_, cause)| seen.insert((cause.code, place(cause)))) {
        words += &hanging(&format!("Fix      {port:<6}"), &cause.fix.summary, look.width);
        // A command is never wrapped or changed, so that it can be pasted. One with a bar is left to the JSON.
        let command = cause.fix.command.as_ref().filter(|command| !command.contains('|'));
        words.extend(command.map(|command| format!("{:17}{}\n", "", text::printable(command))));
    }
    words
}

/// A firewall may need opening on several hooks. Any other cause has one fix, whichever hook shows it.
fn place(cause: &Cause) -> Option<Hook> {
    cause.hook.filter(|_| [CauseCode::FirewallDrop, CauseCode::FirewallReject].contains(&cause.code))
}
