//! The findings, for people and for programs.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use model::text::{self, printable};
use output::story::Look;
use wire::json;

use super::{Finding, State};

/// Where the words start, after the state and the check's name.
const MARGIN: usize = 25;

pub fn write_text(findings: &[Finding], look: Look, out: &mut dyn Write) -> io::Result<()> {
    for finding in findings {
        let (word, style) = match finding.state {
            State::Ok => ("ok", AnsiColor::Green.on_default()),
            State::Limited => ("limited", AnsiColor::Yellow.on_default()),
            State::Failed => ("FAILED", AnsiColor::Red.on_default().bold()),
            State::Unknown => ("unknown", Style::new()),
        };
        let mut margin = format!("{} {:16}", look.paint(style, &format!("{word:8}")), <&str>::from(finding.check));
        for words in [Some(finding.summary.clone()), finding.fix.as_ref().map(|fix| format!("Fix: {fix}."))] {
            let options = textwrap::Options::new(look.width.saturating_sub(MARGIN).max(20))
                .break_words(false)
                .word_splitter(textwrap::WordSplitter::NoHyphenation);
            let Some(words) = words else { continue };
            for line in textwrap::wrap(&printable(&words), options) {
                writeln!(out, "{}{line}", std::mem::replace(&mut margin, " ".repeat(MARGIN)))?;
            }
        }
    }
    let those = |state| findings.iter().filter(move |it| it.state == state).map(|it| <&str>::from(it.check));
    match (those(State::Failed).next(), those(State::Limited).next()) {
        (Some(_), _) => writeln!(out, "\nkptrace watch will not work here: see {}.", text::list(those(State::Failed))),
        (None, Some(_)) => {
            writeln!(out, "\nkptrace watch will work, with limits: see {}.", text::list(those(State::Limited)))
        }
        (None, None) => writeln!(out, "\nkptrace watch will work, with all its evidence."),
    }
}

pub fn write_json(findings: &[Finding], out: &mut dyn Write) -> io::Result<()> {
    let node = &host::name();
    findings.iter().try_for_each(|Finding { check, state, summary, fix }| {
        let record =
            json::doctor::Finding { node, check: check.into(), state: state.as_ref(), summary, fix: fix.as_deref() };
        json::write_record(&record, out)
    })
}
