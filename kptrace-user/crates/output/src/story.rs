//! An attempt's story in words, for every output that people read.

use std::{
    fmt::Write,
    io::{self, IsTerminal},
    sync::OnceLock,
};

use anstyle::{AnsiColor, Style};
use jiff::{Timestamp, tz::TimeZone};
use model::{
    net::Mark,
    report::{
        Cause, CauseCode, Certainty, Fix, HandledBy, Outcome, Report, Rule, Scope, Step, StepPacket, StepPlace,
        StepVerdict,
    },
    text::printable,
};

const PLAIN_WIDTH: usize = 100;
/// With less room than this beside a row's first columns, its words go below them.
const MIN_ROOM: usize = 30;

/// One step of the path.
pub struct PathLine {
    /// A device or a hook.
    pub place: String,
    /// Empty for a step at which nothing happened.
    pub what: String,
    pub is_failure: bool,
}

/// A line for each of the report's steps. The text is not yet safe for a terminal.
pub fn path_lines(report: &Report) -> Vec<PathLine> {
    let previous = [None].into_iter().chain(report.path.iter().map(Some));
    let same_packet = |before: &&Step, step: &Step| before.packet == step.packet;
    previous
        .zip(&report.path)
        .map(|(before, step)| path_line(report, before.filter(|before| same_packet(before, step)), step))
        .collect()
}

pub fn packet_name(step: &Step) -> String {
    match (step.packet, &step.icmp) {
        (StepPacket::Syn, _) => "SYN".into(),
        (StepPacket::SynAck, _) => "SYN-ACK".into(),
        (StepPacket::Datagram, _) => "datagram".into(),
        (StepPacket::Reply, _) => "reply".into(),
        (StepPacket::Segment, _) => "segment".into(),
        (StepPacket::ServerSegment, _) => "server's segment".into(),
        (StepPacket::Reset, _) => "reset".into(),
        (StepPacket::IcmpError, meaning) => format!("ICMP {}", meaning.as_deref().unwrap_or("error")),
    }
}

fn path_line(report: &Report, before: Option<&Step>, step: &Step) -> PathLine {
    let (input, output) = (step.in_device.as_deref(), step.out_device.as_deref());
    let name = packet_name(step);
    let (place, mut parts) = match (step.place, step.tunnel) {
        (StepPlace::Received, Some(tunnel)) => {
            (input, vec![format!("{name} arrived in {} from {}", tunnel.kind, tunnel.source.ip)])
        }
        (StepPlace::Received, None) => (input, vec![format!("{name} arrived")]),
        (StepPlace::Sent, Some(tunnel)) => {
            (output, vec![format!("{name} left in {} to {}", tunnel.kind, tunnel.destination.ip)])
        }
        (StepPlace::Sent, None) => (output, vec![format!("{name} left")]),
        (StepPlace::Kernel, _) => (Some("kernel"), Vec::new()),
        (StepPlace::Hook(hook), _) => {
            (Some(hook.name()), Vec::from_iter(before.is_none().then(|| format!("{name} made here"))))
        }
    };
    parts.extend(changes(report, before, step));
    let is_failure = step.verdict == StepVerdict::Dropped;
    let ending = match step.verdict {
        StepVerdict::Dropped => Some(drop_words(report, step, &name)),
        StepVerdict::Taken if report.outcome == Outcome::Unanswered && !report.is_one_way() => {
            Some("taken, and not given back".into())
        }
        _ => None,
    };
    match (input.zip(output).map(|(input, output)| format!("{input} → {output}")), ending) {
        (Some(way), Some(ending)) => parts.push(format!("{way}: {ending}")),
        (way, ending) => {
            parts.extend(way.filter(|_| step.place == StepPlace::Hook(model::net::Hook::Forward)).or(ending))
        }
    }
    let scope = match step.scope {
        Scope::Node => "",
        Scope::Pod => "pod ",
        Scope::ClientPod => "client ",
    };
    let node = step.node.as_ref().map(|node| format!("{node} ")).unwrap_or_default();
    PathLine { place: format!("{node}{scope}{}", place.unwrap_or("?")), what: parts.join(", "), is_failure }
}

fn changes(report: &Report, before: Option<&Step>, step: &Step) -> Vec<String> {
    let mut changes = Vec::new();
    let is_request = step.packet.is_from_client();
    let first = (report.client, report.destination, Mark(0));
    let Some((source, destination, mark)) =
        before.map(|before| (before.source, before.destination, before.mark)).or(is_request.then_some(first))
    else {
        return changes;
    };
    if is_request && step.destination != destination {
        let pod = report.pod.as_ref().map(|pod| format!(" ({pod})")).unwrap_or_default();
        changes.push(format!("{} → {}{pod}", report.translator(), step.destination));
    }
    if is_request && step.source != source {
        changes.push(format!("SNAT → {}", step.source));
    }
    if !is_request && step.packet != StepPacket::IcmpError {
        changes.extend((step.destination != destination).then(|| format!("SNAT undone → {}", step.destination)));
        changes.extend((step.source != source).then(|| format!("{} undone → {}", report.translator(), step.source)));
    }
    if step.mark != mark && step.mark != Mark(0) {
        changes.push(format!("mark {}", step.mark));
    }
    changes
}

fn drop_words(report: &Report, step: &Step, name: &str) -> String {
    let reason = step.drop_reason.as_deref().unwrap_or("no reason given");
    let is_by_rule = reason == "NETFILTER_DROP" && step.scope == Scope::Node;
    let has_dropped = |rule: &&Rule| is_by_rule && !rule.is_translation;
    let outer = step.tunnel.map(|tunnel| format!("{} packet of the ", tunnel.kind)).unwrap_or_default();
    let verb = if report.outcome == Outcome::Refused { "rejected" } else { "dropped" };
    match report.rule.as_ref().filter(has_dropped) {
        Some(rule) if rule.policy => format!("no rule accepted the {outer}{name}, policy DROP  [{rule}]"),
        Some(rule) => format!("{outer}{name} {verb}  [{rule}]"),
        None if is_by_rule => format!("{outer}{name} {verb} by netfilter"),
        None => format!("{outer}{name} dropped ({reason})"),
    }
}

/// A rule of a chain, or the chain's policy.
pub struct RuleLine<'a> {
    /// Empty for the policy, which has no position.
    pub position: String,
    pub text: &'a str,
    pub has_decided: bool,
}

/// What stands before the rule that decided. One that only translated as it should is not marked as a fault is.
pub fn rule_mark(report: &Report) -> char {
    use CauseCode::{ForeignDnat, RedirectedInPod, StaleRule};
    let is_translation_wrong = |cause: &Cause| matches!(cause.code, ForeignDnat | RedirectedInPod | StaleRule);
    let is_sound = report.rule.as_ref().is_some_and(|rule| rule.is_translation);
    if is_sound && !report.cause.as_ref().is_some_and(is_translation_wrong) { '·' } else { '▶' }
}

/// Its name, and what it did if that was no fault.
pub fn rule_title(report: &Report, rule: &Rule) -> String {
    let remark = if rule_mark(report) == '·' { ", which only chose the endpoint" } else { "" };
    format!("{rule}{}{remark}", if rule.policy { " policy" } else { "" })
}

/// The rule among its neighbours. The text is not yet safe for a terminal.
pub fn rule_lines(rule: &Rule) -> Vec<RuleLine<'_>> {
    let lines = rule.neighbours.iter().map(|(position, text)| {
        let is_policy = rule.policy && rule.text.as_ref() == Some(text);
        RuleLine {
            position: if is_policy { String::new() } else { position.to_string() },
            text,
            has_decided: is_policy || rule.position == Some(*position),
        }
    });
    lines.collect()
}

/// "10.32.1.2:40000 (pod front)". A `connect()` that failed may have had neither an address nor a port yet.
pub fn client(report: &Report) -> String {
    let address = match (report.client.ip.is_unspecified(), report.client.port) {
        (true, _) => report.node.to_string(),
        (false, 0) => report.client.ip.to_string(),
        (false, _) => report.client.to_string(),
    };
    report.client_pod.as_ref().map_or(address.clone(), |pod| format!("{address} (pod {})", pod.name.name))
}

/// Where it went, in a few words.
pub fn handling(report: &Report) -> String {
    let listener = report.listener.as_ref();
    match (report.dnat, &report.pod) {
        (Some(target), Some(pod)) => format!("{} → {target} ({pod})", report.translator()),
        (Some(target), None) => format!("{} → {target}", report.translator()),
        (None, _) if report.handled_by == HandledBy::Listener => {
            listener.map_or("a local listener".into(), |process| format!("listener {process}"))
        }
        (None, Some(pod)) => pod.to_string(),
        (None, None) => "not translated".into(),
    }
}

/// "13:01:13.002", in the local time zone.
pub fn time_of_day(time: Timestamp) -> String {
    TimeZone::system().to_datetime(time).strftime("%H:%M:%S%.3f").to_string()
}

/// "2026-03-01 13:01:13 CET", in the local time zone.
pub fn date(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%F %T %Z").to_string()
}

/// `words`, made safe and wrapped, after `start` and then below themselves.
pub fn hanging(start: &str, words: &str, width: usize) -> String {
    let column = start.chars().count();
    let (first, indent) = match width.saturating_sub(column) < MIN_ROOM {
        true => (format!("{}\n    ", start.trim_end()), 4),
        false => (start.into(), column),
    };
    let options =
        textwrap::Options::new(width - indent).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    format!("{first}{}\n", textwrap::wrap(&printable(words), options).join(&format!("\n{:indent$}", "")))
}

static CLIENT_COLUMNS: OnceLock<usize> = OnceLock::new();

/// For an agent, whose output goes to its client's terminal.
pub fn set_terminal_columns(columns: usize) {
    CLIENT_COLUMNS.get_or_init(|| columns);
}

/// `None` unless standard output goes to a terminal, and 0 if that has no size.
pub fn terminal_columns() -> Option<usize> {
    let own = || rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| usize::from(size.ws_col));
    CLIENT_COLUMNS.get().copied().or_else(own)
}

/// How text is laid out for one stream.
#[derive(Clone, Copy)]
pub struct Look {
    pub width: usize,
    pub has_colour: bool,
}

impl Look {
    pub fn for_stdout() -> Self {
        let columns = terminal_columns().unwrap_or(0);
        let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_none_or(|term| term == "dumb");
        Self {
            width: if columns == 0 { PLAIN_WIDTH } else { columns.clamp(40, 120) },
            has_colour: io::stdout().is_terminal() && !is_unwanted,
        }
    }

    /// In a pipe each row stays on one line, for `grep` and for monitoring systems.
    pub fn for_rows() -> Self {
        let look = Self::for_stdout();
        if terminal_columns().is_some() { look } else { Self { width: usize::from(u16::MAX), ..look } }
    }

    pub fn paint(self, style: Style, text: &str) -> String {
        let style = if self.has_colour { style } else { Style::new() };
        format!("{style}{}{style:#}", printable(text))
    }

    pub fn headline(self, report: &Report) -> String {
        let colour = match report.outcome {
            _ if report.cause.is_some() => AnsiColor::Red,
            _ if report.has_worked() && report.dns_error().is_none() => AnsiColor::Green,
            _ => AnsiColor::Yellow,
        };
        let service = report.service.as_ref().map(|service| format!("  {service}")).unwrap_or_default();
        let word = self.paint(colour.on_default().bold(), report.headline());
        // A flow may be much older than the datagram that its story is about.
        let (protocol, time) = match (report.udp, report.path.first()) {
            (Some(_), Some(first)) => ("/udp", first.time),
            _ => ("", report.time),
        };
        format!(
            "{}  {word}  {} → {}{protocol}{}",
            time_of_day(time),
            printable(&client(report)),
            report.destination,
            printable(&service)
        )
    }

    /// Everything after the headline.
    pub fn story(self, report: &Report) -> String {
        self.path(report) + &self.explanation(report)
    }

    /// With an empty line after it, unless it has no step.
    pub fn path(self, report: &Report) -> String {
        let mut path = String::new();
        let lines: Vec<_> = path_lines(report).into_iter().filter(|line| !line.what.is_empty()).collect();
        let column = lines.iter().map(|line| line.place.chars().count()).max().unwrap_or(0).max(11) + 2;
        for line in lines {
            let style = if line.is_failure { AnsiColor::Red.on_default() } else { Style::new() };
            path += &self.paragraph(&line.place, column, &line.what, style);
        }
        path.extend((!path.is_empty()).then_some('\n'));
        path
    }

    /// The cause, its evidence, the notes and the fix.
    pub fn explanation(self, report: &Report) -> String {
        let mut words: String = report.cause.iter().map(|cause| self.cause(cause, report.rule.as_ref())).collect();
        for note in &report.notes {
            words += &self.labelled("Note", &note.summary);
        }
        words.extend(report.cause.as_ref().map(|cause| self.fix(&cause.fix)));
        words
    }

    /// With its evidence, and without its fix.
    pub fn cause(self, cause: &Cause, rule: Option<&Rule>) -> String {
        let doubt = if cause.certainty == Certainty::Inferred { ", inferred" } else { "" };
        let mut words =
            self.paragraph("Why", 6, &format!("{} [{}{doubt}]", cause.summary, cause.code), Style::new().bold());
        for (index, evidence) in cause.evidence.iter().enumerate() {
            words += &self.labelled(if index == 0 { "Seen" } else { "" }, evidence);
        }
        if let Some(text) = rule.filter(|rule| !rule.policy).and_then(|rule| rule.text.as_ref()) {
            let _ = writeln!(words, "  Rule  {}", printable(text));
        }
        words
    }

    pub fn fix(self, fix: &Fix) -> String {
        let mut words = self.labelled("Fix", &fix.summary);
        // A command is never wrapped, so that it can be pasted.
        if let Some(command) = &fix.command {
            let _ = writeln!(words, "          {}", self.paint(AnsiColor::Cyan.on_default(), command));
        }
        words.extend(fix.persistence.as_ref().map(|persistence| self.labelled("", persistence)));
        words.extend(fix.undo.as_ref().map(|undo| format!("  Undo    {}\n", printable(undo))));
        words
    }

    pub fn labelled(self, label: &str, text: &str) -> String {
        self.paragraph(label, 6, text, Style::new())
    }

    fn paragraph(self, label: &str, column: usize, text: &str, style: Style) -> String {
        let options = textwrap::Options::new(self.width.saturating_sub(column + 2).max(20))
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        let (text, label) = (printable(text), printable(label));
        let labels = [&*label].into_iter().chain(std::iter::repeat(""));
        labels
            .zip(textwrap::wrap(&text, options))
            .map(|(label, line)| format!("  {label:column$}{}\n", self.paint(style, &line)))
            .collect()
    }
}
