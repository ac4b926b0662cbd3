//! True things that mislead people, or will bite later.

mod misleading;
mod udp;
mod warnings;

use model::report::{Note, NoteCode};

use super::{case::Case, ranking::Diagnosis};

pub fn find(case: &Case, diagnosis: &Diagnosis) -> Vec<Note> {
    let other_fault = diagnosis.other_fault.as_ref().map(|fault| Note {
        code: NoteCode::OtherFault,
        summary: format!("This did not decide the attempt, but may fail others ({}): {}", fault.code, fault.summary),
    });
    // The other notes are about what was seen.
    if case.is_predicted() {
        return Vec::from_iter(other_fault);
    }
    let cause = diagnosis.cause.as_ref();
    let notes = [
        (NoteCode::EventsLost, warnings::events_lost(case)),
        (NoteCode::TracepointSkipped, warnings::tracepoint_skipped(case, cause)),
        (NoteCode::WrongCluster, warnings::wrong_cluster(case)),
        (NoteCode::EbpfProxy, warnings::ebpf_proxy(case, cause)),
        (NoteCode::ListenerBypassed, misleading::listener_bypassed(case)),
        (NoteCode::InputRuleIrrelevant, misleading::input_rule_irrelevant(case)),
        (NoteCode::OtherPortsForwarded, cause.and_then(|cause| misleading::other_ports_forwarded(case, cause))),
        (NoteCode::LocalClient, misleading::local_client(case)),
        (NoteCode::TwoRuleSets, warnings::two_rule_sets(case)),
        (NoteCode::MssExceedsMtu, warnings::mss_exceeds_mtu(case)),
        (NoteCode::DnsError, udp::dns_error(case)),
        (NoteCode::OneWay, udp::one_way(case, cause)),
        (NoteCode::DatagramsDropped, udp::unfollowed_drops(case, cause)),
        (NoteCode::EarlierSynFailed, warnings::earlier_syn_failed(case)),
    ];
    other_fault
        .into_iter()
        .chain(notes.into_iter().filter_map(|(code, summary)| Some(Note { code, summary: summary? })))
        .collect()
}
