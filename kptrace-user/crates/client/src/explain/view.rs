//! Shows a prediction as text or JSON.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use engine::predict::{Doubt, PredictedPath};
use model::{
    net::{Address, Hook},
    report::{Outcome, Report, StepPlace},
    text::{self, printable},
};
use output::story::Look;
use wire::{Frozen, json};

use super::{Fragment, file::HOW_TO_SAVE};

/// All that `explain` has to say about whole rules.
pub struct Explanation<'a> {
    pub paths: &'a [PredictedPath],
    pub doubt: Option<&'a Doubt>,
    pub limits: &'a [String],
    /// What would settle the doubt.
    pub next: &'a str,
}

impl Explanation<'_> {
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        self.paths.iter().try_for_each(|path| {
            let record = json::explain::PredictedPath {
                report: (&path.report).into(),
                probability: path.probability,
                assumptions: &path.assumptions,
                doubt: self.doubt.map(ToString::to_string),
                limits: self.limits,
            };
            json::write_record(&record, out)
        })
    }

    pub fn write_text(&self, look: Look, out: &mut dyn Write) -> io::Result<()> {
        for (index, predicted) in self.paths.iter().enumerate() {
            writeln!(out, "{}\n", self.headline(look, predicted))?;
            for assumption in &predicted.assumptions {
                write!(out, "{}", look.labelled("If", assumption))?;
            }
            write_path(look, predicted, out)?;
            // Endpoints that meet the same rule share its explanation.
            let stop =
                |it: &'_ PredictedPath| it.report.cause.as_ref().map(|cause| (cause.code, it.report.rule.clone()));
            match stop(predicted) {
                None => {}
                Some(_) if index > 0 && stop(&self.paths[index - 1]) == stop(predicted) => {
                    write!(out, "\n{}", look.labelled("Why", "As above."))?;
                }
                Some(_) => write!(out, "\n{}", look.explanation(&predicted.report))?,
            }
            writeln!(out)?;
        }
        if let Some(doubt) = self.doubt {
            write!(out, "{}", look.labelled("Open", &format!("This is not certain: {doubt}. {}", self.next)))?;
        }
        self.limits.iter().try_for_each(|limit| write!(out, "{}", look.labelled("Note", limit)))
    }

    fn headline(&self, look: Look, predicted: &PredictedPath) -> String {
        let report = &predicted.report;
        let (verb, colour) = match (&report.cause, report.outcome) {
            (None, _) => ("PASS", AnsiColor::Green),
            (_, Outcome::Dropped) => ("DROP", AnsiColor::Red),
            (_, Outcome::Refused) => ("REFUSE", AnsiColor::Red),
            _ => ("FAIL", AnsiColor::Red),
        };
        let word = match self.doubt {
            Some(_) => look.paint(AnsiColor::Yellow.on_default().bold(), &format!("MAY {verb}")),
            None => look.paint(colour.on_default().bold(), &format!("WOULD {verb}")),
        };
        let service = report.service.as_ref().map(|service| format!("  {service}")).unwrap_or_default();
        let share = if predicted.probability < 1.0 {
            format!("  ({:.1}%)", predicted.probability * 100.0)
        } else {
            String::new()
        };
        format!("{word}  {}{}{share}", ends(report), printable(&service))
    }
}

fn ends(Report { client, destination, udp, .. }: &Report) -> String {
    let protocol = if udp.is_some() { "/udp" } else { "" };
    let client = if client.ip.is_unspecified() { "an outside client".into() } else { client.ip.to_string() };
    match destination {
        Address { ip, port } if ip.is_unspecified() => format!("{client} → port {port}{protocol} of the node"),
        _ => format!("{client} → {destination}{protocol}"),
    }
}

fn write_path(look: Look, predicted: &PredictedPath, out: &mut dyn Write) -> io::Result<()> {
    for (step, happenings) in predicted.report.path.iter().zip(&predicted.happenings) {
        let StepPlace::Hook(hook) = step.place else {
            match (step.place, happenings.first()) {
                (StepPlace::Kernel, Some(by_rule)) => {
                    writeln!(out, "  {:13}{}", "device", look.paint(Style::new(), by_rule))?
                }
                (StepPlace::Kernel, None) => writeln!(out, "  {:13}dropped", "routing")?,
                _ => {}
            }
            continue;
        };
        let way =
            step.in_device.as_ref().zip(step.out_device.as_ref()).map(|(input, output)| format!("{input} → {output}"));
        let mut lines: Vec<&str> = way.iter().chain(happenings).map(String::as_str).collect();
        if lines.is_empty() {
            lines.push("unchanged");
        }
        if hook == Hook::Input && predicted.report.cause.is_none() && predicted.report.ipvs.is_none() {
            lines.push("left to the node's own sockets");
        }
        for (index, line) in lines.into_iter().enumerate() {
            writeln!(out, "  {:13}{}", if index == 0 { hook.name() } else { "" }, look.paint(Style::new(), line))?;
        }
    }
    Ok(())
}

impl Fragment {
    fn doubt(&self) -> String {
        format!(
            "these lines do not show whether the SYN reaches those rules, or whether FORWARD lets it pass. \
             For the rest, run `{HOW_TO_SAVE}` on the node, then `kptrace explain --port {} --rules rules.txt`",
            self.port
        )
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let (service, endpoints) = (Frozen::from_model(&self.service), Frozen::from_model(&self.endpoints));
        let record = json::explain::Fragment { port: self.port, service, endpoints, doubt: self.doubt(), limits: &[] };
        json::write_record(&record, out)
    }

    pub fn write_text(&self, look: Look, out: &mut dyn Write) -> io::Result<()> {
        let word = look.paint(AnsiColor::Yellow.on_default().bold(), "FRAGMENT");
        writeln!(out, "{word}  port {}  {}\n", self.port, printable(&self.service.to_string()))?;
        let shown = match self.endpoints.is_empty() {
            true => "These lines show none of the Service's endpoints.".into(),
            false => format!("The Service's rules translate to {}.", text::list(&self.endpoints)),
        };
        write!(out, "{}{}", look.labelled("Seen", &shown), look.labelled("Open", &format!("But {}.", self.doubt())))
    }
}
