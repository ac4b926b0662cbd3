use model::{event::Conntrack, facts::rules::Action, net::Family};

use super::*;
use crate::diagnose::{decision::Decision, hook_query, words};

pub const FINDERS: &[Finder] =
    &[Finder::stops(Stage::ReplyTranslation, find), Finder::stops(Stage::ReplyTranslation, kept_by_node)];

fn find(case: &Case) -> Option<Cause> {
    let answer = case.protocol().answer();
    let target = case.transmission.dnat.filter(|_| case.is_answered())?;
    let reply = &case.transmission.reply;
    // Without hooks, a local client's reply is last seen before it is translated back.
    let last = reply.on_node().next_back().filter(|_| case.sees_hooks() || !case.transmission.is_client_local)?;
    if last.tuple.source != target {
        return None;
    }
    let bridge = reply
        .inputs()
        .next()
        .and_then(|input| case.link(case.link(input.index)?.master?))
        .filter(|link| link.is_kind("bridge"));
    let setting =
        format!("net/bridge/bridge-nf-call-{}", if case.family() == Family::Ipv4 { "iptables" } else { "ip6tables" });
    let value = case.facts.sysctl(setting.clone()).known();
    let summary = format!(
        "The {answer} reaches the client from {target}, not from {}, so the client does not recognise it.",
        case.destination()
    );
    let bridge = bridge.filter(|bridge| !bridge.calls_iptables && value != Some(&Some(1)));
    let name = setting.replace('/', ".");
    let enable = Fix::new("Send bridged packets through netfilter.").sysctl(&setting, 1, 0);
    let (evidence, fix) = match (bridge.map(|bridge| &bridge.name), value) {
        (None, _) => (
            "The reply passed this node, and conntrack did not undo the DNAT.".into(),
            Fix::new(
                "Make the reply pass conntrack on this node: look for a notrack rule or a conntrack zone that matches it.",
            ),
        ),
        (Some(bridge), Some(Some(_))) => (shared(bridge, &format!("{name} is 0")), enable),
        (Some(bridge), Some(None)) => (shared(bridge, "br_netfilter is not loaded"), with_module(enable)),
        (Some(bridge), None) => (
            format!(
                "Client and pod share the bridge {bridge}, and {name} could not be read. Unless it is 1, the reply never meets conntrack."
            ),
            with_module(enable),
        ),
    };
    let certainty = Certainty::observed_if(bridge.is_none() || value.is_some());
    Some(Cause::new(CauseCode::ReplyNotTranslated, certainty, summary).on_reply().because(evidence).fix(fix))
}

/// After SNAT the reply is addressed to this node, whose own TCP gets it unless conntrack knows it.
fn kept_by_node(case: &Case) -> Option<Cause> {
    let Names { protocol, answer, .. } = case.names();
    let (snat, reply) = (case.transmission.snat?, &case.transmission.reply);
    let dropped =
        case.non_netfilter_drop().filter(|it| it.direction() == Direction::Reply && it.reason() == "NO_SOCKET")?;
    if dropped.seen.tunnel.is_some() || dropped.seen.tuple.destination != snat {
        return None;
    }
    let end = format!("so it was not translated back from {snat}, and this node's own {protocol} refused it");
    let cause = if reply.bare().any(|event| event.conntrack == Conntrack::Untracked) {
        let exemptions =
            hook_query::evaluate_exemptions(&case.for_detail(), reply).into_iter().flat_map(|it| &it.exemptions);
        let rule = exemptions
            .map(Decision::inferred)
            .find(|rule| rule.summary().is_some_and(|it| it.action == Action::NoTrack));
        let fix = Fix::new(format!(
            "Keep replies from port {} out of the notrack rule: NAT needs conntrack in both directions.",
            case.target().port
        ));
        Cause::new(
            CauseCode::Untracked,
            Certainty::Observed,
            format!("A notrack rule exempts the {answer} from conntrack, {end}."),
        )
        .also(rule.map(|rule| format!("It matched {}.", rule.name())))
        .fix(fix)
    } else {
        let fix = Fix::new(
            "Look for a rule that puts one direction into another conntrack zone, and for a program that flushes conntrack.",
        );
        Cause::new(
            CauseCode::ReplyNotTranslated,
            Certainty::Observed,
            format!("Conntrack did not recognise the {answer}, {end}."),
        )
        .fix(fix)
    };
    Some(cause.at(dropped).also(words::drop_evidence(case, dropped)))
}

fn shared(bridge: &str, state: &str) -> String {
    format!("Client and pod share the bridge {bridge}, and {state}, so the reply never met conntrack.")
}

fn with_module(fix: Fix) -> Fix {
    Fix { command: fix.command.map(|command| format!("modprobe br_netfilter && {command}")), ..fix }
}
