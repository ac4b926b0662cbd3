//! The selected attempt: why it failed, its path hook by hook, the rule, the fix and the evidence.

use std::time::Duration;

use model::{
    report::{Certainty, Fix, NoteCode, Report},
    text,
};
use ratatui::{buffer::Buffer, layout::Rect, text::Span, widgets::Block};

use super::{
    Context,
    page::Page,
    theme::{self, ACCENT, BAD, FAINT, GOOD, PLAIN, STRONG, span},
};
use crate::stats::Fate;
use crate::{
    story::{handling, path_lines, rule_lines, rule_mark, rule_title, time_of_day},
    tui::view::Mode,
};

type Section = fn(&mut Page, &Report);

/// What to do comes before the details, since a small screen shows only the beginning.
const SECTIONS: [Section; 7] = [why, slowness, fix, path, rule, evidence, facts];

/// Returns how many lines it can scroll.
pub fn draw(context: Context, frame: Block<'static>, area: Rect, buffer: &mut Buffer) -> usize {
    let Some(report) = &context.scene.told else {
        let mut page = Page::new(&frame, area);
        page.paragraph(Vec::new(), "The story of the selected row shows here.", FAINT);
        return page.draw(frame, 0, "", area, buffer);
    };
    let write = |is_airy: bool| {
        let mut page = Page::new(&frame, area);
        let mut written = 0;
        for section in SECTIONS {
            if is_airy && page.height() > written {
                page.gap();
            }
            written = page.height();
            section(&mut page, report);
        }
        page
    };
    let dense = write(false);
    let page = if dense.height() + SECTIONS.len() - 2 <= frame.inner(area).height.into() { write(true) } else { dense };
    let title = theme::title([
        span(report.headline(), theme::of_fate(Fate::of(report)).bold()),
        span(format!(" {} → {}", report.client, report.destination), STRONG),
    ]);
    // After a fix, the time shows that the story is an old one.
    let time = theme::title([span(format!("{:.8}", time_of_day(report.time)), FAINT)]).right_aligned();
    let frame = if title.width() + time.width() + 3 <= area.width.into() { frame.title(time) } else { frame };
    let keys = if matches!(context.view.mode, Mode::Panes) { "J K, d" } else { "j k" };
    page.draw(frame.title(title), context.view.scroll, keys, area, buffer)
}

fn label(name: &str) -> Vec<Span<'static>> {
    vec![span(format!("{name:6}"), ACCENT.bold())]
}

/// The label for the first of several lines, and a blank for the others.
fn labels(name: &str) -> impl Iterator<Item = Vec<Span<'static>>> {
    [label(name)].into_iter().chain(std::iter::repeat(label("")))
}

fn why(page: &mut Page, report: &Report) {
    match &report.cause {
        Some(cause) => {
            let doubt = if cause.certainty == Certainty::Inferred { ", inferred" } else { "" };
            page.paragraph(label("Why"), &format!("{} [{}{doubt}]", cause.summary, cause.code), STRONG);
        }
        None => page.paragraph(label("Went"), &handling(report), STRONG),
    }
}

fn slowness(page: &mut Page, report: &Report) {
    let note = report.notes.iter().find(|note| note.code == NoteCode::Slow);
    note.into_iter().for_each(|note| page.paragraph(label("Slow"), &note.summary, PLAIN));
}

fn path(page: &mut Page, report: &Report) {
    let (lines, mut labels) = (path_lines(report), labels("Path"));
    let column = lines.iter().map(|line| text::printable(&line.place).chars().count()).max().unwrap_or(0);
    for (line, mut margin) in lines.iter().zip(&mut labels) {
        let (mark, place, words) = match (line.is_failure, line.what.is_empty()) {
            (true, _) => (span("✗ ", BAD.bold()), BAD.bold(), BAD),
            (false, false) => (span("● ", GOOD), PLAIN, PLAIN),
            (false, true) => (span("│ ", FAINT), FAINT, PLAIN),
        };
        margin.extend([mark, span(format!("{:column$}  ", text::printable(&line.place)), place)]);
        page.paragraph(margin, &line.what, words);
    }
    // With no drop to mark, what failed is what came of the path as a whole.
    if let Some(cause) = report.cause.as_ref().filter(|_| !lines.iter().any(|line| line.is_failure)) {
        let margin = labels.next().into_iter().flatten().chain([span("✗ ", BAD.bold())]);
        page.paragraph(margin.collect(), cause.code.as_ref(), BAD.bold());
    }
}

fn rule(page: &mut Page, report: &Report) {
    let Some(rule) = &report.rule else { return };
    page.paragraph(label("Rule"), &rule_title(report, rule), PLAIN);
    let lines = rule_lines(rule);
    let column = lines.iter().map(|line| line.position.len()).max().unwrap_or(0);
    for line in lines {
        let (mark, style) = match line.has_decided {
            true => (rule_mark(report), if rule_mark(report) == '▶' { BAD.bold() } else { PLAIN }),
            false => (' ', FAINT),
        };
        let position = if column == 0 { String::new() } else { format!("{:>column$} ", line.position) };
        page.paragraph([label(""), vec![span(format!("{mark} {position}"), style)]].concat(), line.text, style);
    }
}

fn fix(page: &mut Page, report: &Report) {
    let Some(Fix { summary, command, undo, persistence }) = report.cause.as_ref().map(|cause| &cause.fix) else {
        return;
    };
    page.paragraph(label("Fix"), summary, PLAIN);
    command.iter().for_each(|command| page.command(label(""), command, GOOD.bold()));
    persistence.iter().for_each(|persistence| page.paragraph(label(""), persistence, PLAIN));
    undo.iter().for_each(|undo| page.command(label("Undo"), undo, PLAIN));
}

fn evidence(page: &mut Page, report: &Report) {
    for (evidence, label) in report.cause.iter().flat_map(|cause| &cause.evidence).zip(labels("Seen")) {
        page.paragraph(label, evidence, PLAIN);
    }
    let notes = report.notes.iter().filter(|note| note.code != NoteCode::Slow);
    notes.for_each(|note| page.paragraph(label("Note"), &note.summary, PLAIN));
}

fn facts(page: &mut Page, report: &Report) {
    let facts = [
        Some(format!("{} on {}", time_of_day(report.time), report.route())),
        report.service.as_ref().map(|service| format!("to {service}")),
        Some(text::count(report.udp.map_or(report.syns, |udp| udp.datagrams) as usize, report.protocol.request()))
            .filter(|_| !report.is_without_handshake()),
        (report.answer_time().or(report.reply_microseconds.map(Duration::from_micros)))
            .map(|time| format!("reply after {}", text::time(time))),
        report.listener.as_ref().map(|listener| format!("taken by {listener}")),
    ];
    page.paragraph(label("When"), &facts.into_iter().flatten().collect::<Vec<_>>().join(", "), PLAIN);
}
