//! Shows roles to people.

use std::collections::{BTreeMap, HashSet};

use anstyle::{AnsiColor, Style};
use output::story::{Look, hanging};

use super::{Kind, Note, Role};

/// A broken node has the same finding on every port.
const NOTES_PER_CODE: usize = 5;

/// A row for each role. `in_full` gives each its reasons, as for ports that were asked about.
pub fn rows(roles: &[Role], general: &[Note], in_full: bool, look: Look) -> String {
    let port = |role: &Role| {
        format!("{}{}/{}", role.port, role.last_port.map(|last| format!("-{last}")).unwrap_or_default(), role.protocol)
    };
    let port_width = roles.iter().map(|role| port(role).len()).max().unwrap_or(0) + 2;
    let kind_width = roles.iter().map(|role| role.kind.to_string().len()).max().unwrap_or(0) + 2;
    let mut table = String::new();
    if !roles.is_empty() {
        let heading = format!("{:port_width$}{:kind_width$}WHO GETS ITS TRAFFIC", "PORT", "KIND");
        table += &(look.paint(Style::new().bold(), &heading) + "\n");
    }
    for role in roles {
        let mut words = if in_full { &role.summary } else { &role.brief }.clone();
        let mut codes: Vec<_> =
            role.notes.iter().filter(|note| !general.contains(note)).map(|note| note.code).collect();
        codes.dedup();
        words.extend(codes.iter().map(|code| format!(" [{code}]")));
        table +=
            &hanging(&format!("{:port_width$}{:kind_width$}", port(role), role.kind.to_string()), &words, look.width);
    }
    if !in_full && roles.iter().any(|role| role.kind == Kind::NodePort) {
        let legend =
            "A NodePort is a rule, not a socket, so ss does not show it. `kptrace ports PORT` tells more of one port.";
        table += &format!("\n{}", hanging("", legend, look.width));
    }
    table + &findings(general.iter().chain(roles.iter().flat_map(|role| &role.notes)), look)
}

/// Each distinct note once, by code.
pub fn findings<'a>(notes: impl Iterator<Item = &'a Note>, look: Look) -> String {
    let (mut by_code, mut seen, mut words) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new(), String::new());
    for note in notes.filter(|note| seen.insert(*note)) {
        by_code.entry(note.code).or_default().push(note);
    }
    for (code, notes) in by_code {
        words += &format!("\n{}\n", look.paint(AnsiColor::Yellow.on_default().bold(), code.as_ref()));
        for note in notes.iter().take(NOTES_PER_CODE) {
            words += &hanging("  ", &note.summary, look.width);
            // A command is never wrapped, so that it can be pasted.
            words.extend(
                note.command.iter().map(|it| format!("    {}\n", look.paint(AnsiColor::Cyan.on_default(), it))),
            );
        }
        if notes.len() > NOTES_PER_CODE {
            words += &format!("  And {} more, which --output json lists.\n", notes.len() - NOTES_PER_CODE);
        }
    }
    words
}
