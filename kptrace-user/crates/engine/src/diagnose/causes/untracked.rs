use model::{
    event::Conntrack,
    facts::rules::{Action, Backend, ChainId, TableId, Treatment},
    net::Protocol,
};

use rules::owner::Opening;

use super::*;
use crate::{
    attempt::PacketPath,
    diagnose::{allow, decision::Decision, hook_query},
};

pub const FINDERS: &[Finder] =
    &[Finder::misdirects(Stage::Conntrack, find), Finder::stops(Stage::Conntrack, defeats_accept)];

fn find(case: &Case) -> Option<Cause> {
    let request = case.names().request;
    let intent = case.untranslated()?;
    let marked = case.transmission.request.bare().find(|event| event.conntrack == Conntrack::Untracked);
    // UDP takes the mark off before it drops a datagram, and without hooks nothing else sees it.
    let may_be_unseen = case.protocol() == Protocol::Udp && !case.sees_hooks();
    (marked.is_some() || may_be_unseen).then_some(())?;
    let is_candidate = |table: &TableId, _: &str| table.backend == Backend::Nftables || table.name == "raw";
    let rule = case.matched_rule(is_candidate, |action| *action == Action::NoTrack);
    let event = marked.or(case.transmission.request.bare().next().filter(|_| rule.is_some()))?;
    let chain = rule.as_ref().map(|rule| rule.id.chain.table.chain(rule.base_chain())).or_else(|| raw_chain(case));
    let summary = format!(
        "A notrack rule exempts this {request} from conntrack, so the nat chains never ran and {} could not translate it.",
        intent.service.name
    );
    let advice = "Keep this port out of the notrack rule: a Service needs conntrack.".to_owned();
    let accept = chain.map(|chain| allow::accept_first(case, &chain, event, Some(case.nat_hook())));
    let fix = Opening { advice, ..accept.unwrap_or_default() }.into();
    let cause = Cause::new(CauseCode::Untracked, Certainty::observed_if(marked.is_some()), summary).also(
        (!case.is_predicted() && marked.is_some())
            .then(|| "The packet was marked untracked, and has no conntrack entry.".into()),
    );
    let is_empty = case.entry().is_some_and(|entry| entry.treatment == Treatment::NoEndpoints);
    let cause = cause
        .also(is_empty.then(|| "The Service also has no ready endpoint, so it fails until that is mended too.".into()));
    Some(cause.also(rule.map(|rule| format!("It matched {}.", rule.name()))).fix(fix))
}

/// A firewall that lets in the replies of known connections does not know one that conntrack has not seen.
fn defeats_accept(case: &Case) -> Option<Cause> {
    let answer = case.protocol().answer();
    let dropped = case
        .netfilter_drop()
        .filter(|it| it.is_on_node() && it.seen.tunnel.is_none() && it.direction() == Direction::Reply)?;
    let (case, transmission) = (&case.lenient_with_old_recordings(), case.transmission);
    let is_untracked = |path: &&PacketPath| path.bare().any(|event| event.conntrack == Conntrack::Untracked);
    let (path, verdict) =
        ([&transmission.reply, &transmission.request].into_iter().find(is_untracked)?, case.verdict.as_ref()?);
    let tracked = hook_query::evaluate_drop_if_tracked(case, dropped, dropped.known_hook()?)?;
    if !tracked.findings.is_empty() || !tracked.gaps.is_empty() {
        return None;
    }
    let detail = &case.for_detail();
    let evaluations = [
        hook_query::evaluate_drop(detail, dropped, dropped.known_hook()?),
        hook_query::evaluate_exemptions(detail, path),
    ];
    let exemptions = evaluations.into_iter().flatten().flat_map(|it| &it.exemptions).map(Decision::inferred);
    let mut exemptions = exemptions.filter(|rule| rule.summary().is_some_and(|it| it.action == Action::NoTrack));
    let summary = format!(
        "{} exempts this connection from conntrack, so its {answer} is not an established connection's, and {} drops it.",
        exemptions.next().map_or("A notrack rule".into(), |rule| format!("A notrack rule, {},", rule.name())),
        verdict.name()
    );
    let accept = verdict.texts.iter().find(|(_, text)| text.to_lowercase().contains("established"));
    let accept = accept.map_or("With conntrack, the rules would accept it.".into(), |(at, text)| {
        format!("With conntrack, rule {at} of that chain would accept it: {text}")
    });
    let fix = Fix::new(format!(
        "Keep port {} out of the notrack rules, or accept replies from that port without asking for their state. Allowing the client in a policy does not help.",
        case.target().port
    ));
    Some(
        Cause::new(CauseCode::Untracked, Certainty::observed_if(verdict.is_observed()), summary)
            .at(dropped)
            .because(accept)
            .fix(fix),
    )
}

/// The raw chain that has such a rule, where neither a trace nor the evaluator named it.
fn raw_chain(case: &Case) -> Option<ChainId> {
    let backends = case.facts.backends(case.family()).known()?.iter().filter(|backend| **backend != Backend::Nftables);
    backends.map(|backend| TableId::new(*backend, case.family(), "raw").chain(case.nat_hook().name())).find(|id| {
        let chain = case.facts.chain(id.clone()).known().and_then(Option::as_ref);
        chain.is_some_and(|chain| chain.rules.iter().any(|rule| rule.action == Action::NoTrack))
    })
}
