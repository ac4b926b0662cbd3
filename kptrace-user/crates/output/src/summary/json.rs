//! The summary for programs.

use std::io::{self, Write};

use model::histogram::Histogram;
use wire::{
    Frozen,
    json::{self, totals::*},
};

use super::{Summary, cause_codes, faults, first_and_last};
use crate::stats::{self, Group, Row, Subject, Target};

impl Summary {
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let (groups, tracing, (from, until)) = (self.stats.by_culprit(), &self.stats.tracing, self.span().unzip());
        let cause = |(row, has_story): &(Row, bool)| {
            let (fault, (first, last)) = (row.fault(&groups)?, first_and_last(row, &groups));
            let (code, culprit) = (Frozen::from_model(&fault.code), Frozen::from_model(&fault.culprit));
            let example = has_story.then(|| json::Report::from(&*row.example));
            Some(Cause { code, culprit, attempts: row.tally.failed, first, last, example })
        };
        let totals = Totals {
            from,
            until,
            nodes: tracing.setups.iter().map(|(node, setup)| Node { node, setup: Frozen::from_model(setup) }).collect(),
            counts: counts(groups.iter()),
            slow: self.slow,
            lost: Frozen::from_model(&tracing.lost),
            warnings: &self.warnings,
            services: stats::services(&groups).iter().map(|row| service(row, &groups)).collect(),
            causes: faults(&groups).iter().filter_map(cause).collect(),
        };
        json::write_record(&totals, out)
    }
}

fn service(row: &Row, groups: &[Group]) -> Service {
    let endpoint = |row: &Row| Endpoint {
        address: if let Subject::Endpoint(_, address) = &row.subject { Frozen::from_model(address) } else { None },
        pod: row.pod().map(Frozen::from_model),
        counts: counts(row.members(groups)),
        causes: cause_codes(row, groups),
    };
    let (service, port) = match &row.subject {
        Subject::Service(Target::Service(name)) => (Some(Frozen::from_model(name)), None),
        Subject::Service(Target::Port(port)) => (None, Some(*port)),
        _ => (None, None),
    };
    let endpoints = stats::endpoints(groups, row).iter().map(endpoint).collect();
    Service { service, port, counts: counts(row.members(groups)), endpoints }
}

fn counts<'a>(groups: impl Iterator<Item = &'a Group>) -> Counts {
    let mut times = Histogram::default();
    let tally = stats::Tally::of(groups.inspect(|group| times.merge(&group.times)));
    let at = |percent| Some(times.percentile(percent)?.as_micros() as u64);
    let percentiles = || Some(Percentiles { p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? });
    Counts {
        attempts: tally.total(),
        failures: tally.failed,
        unknown: tally.unknown,
        answer_microseconds: percentiles(),
    }
}
