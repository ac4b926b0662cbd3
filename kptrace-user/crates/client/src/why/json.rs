//! Writes the answer for programs.

use std::io::{self, Write};

use wire::{
    Frozen,
    json::{why, write_record},
};

use super::{Answer, answer::Blame, judge::Try};
use crate::check;

pub fn write(answer: &Answer, out: &mut dyn Write) -> io::Result<()> {
    let Answer { state, summary, limits, .. } = answer;
    let (nodes, absent) = (answer.nodes.iter().map(|it| it.as_str()), answer.absent.iter().map(check::json::absent));
    let status = Frozen::from_model(state);
    write_record(&why::Summary { status, summary, nodes: nodes.collect(), absent: absent.collect(), limits }, out)?;
    answer.blames.iter().try_for_each(|it| write_record(&blame(it), out))?;
    answer.tries.iter().try_for_each(|it| write_record(&probe(it), out))?;
    answer.node_ports.iter().try_for_each(|grid| check::json::write_cells(grid, out))?;
    answer.tries.iter().flat_map(|it| &it.report).try_for_each(|report| output::json::write_attempt(report, out))
}

fn blame(blame: &Blame) -> why::Blame<'_> {
    why::Blame {
        culprit: Frozen::from_model(&blame.culprit),
        verdict: Frozen::from_model(&blame.verdict),
        fix: Frozen::from_model(&blame.fix),
        other_causes: blame.others.iter().flat_map(|verdict| &verdict.cause).map(Frozen::from_model).collect(),
        policies: &blame.policies,
    }
}

fn probe(it: &Try) -> why::Probe<'_> {
    why::Probe {
        node: &it.plan.source.node,
        client_pod: Frozen::from_model(&it.plan.source.pod.as_ref().map(|pod| pod.for_report())),
        protocol: Frozen::from_model(&it.plan.protocol),
        destination: Frozen::from_model(&it.plan.destination),
        service: Frozen::from_model(&it.plan.service),
        is_endpoint: it.plan.endpoint.is_some(),
        pod: it.server().1.map(Frozen::from_model),
        verdict: Frozen::from_model(&it.verdict),
        handshake_microseconds: it.probe.as_ref().and_then(|probe| probe.handshake).map(|time| time.as_micros() as u64),
        attempt: it.report.as_ref().map(|report| report.id.as_str()),
    }
}
