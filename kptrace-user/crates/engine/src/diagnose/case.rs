//! All that is known about one attempt, and the questions that several causes ask of it.

use std::net::IpAddr;

use model::{
    event::{Conntrack, IcmpMeaning, Packet, Place, RuleHit, TracedPacket, Verdict},
    facts::{
        Facts,
        counter::Count,
        evaluation::{Evaluation, Finding},
        node::{Link, Listener},
        other_proxy::OtherProxy,
        rules::{Action, Backend, ProxyEntry, ProxyRules, TableId, Treatment},
    },
    input::Start,
    net::{Address, Family, Hook, Namespace, Protocol, SocketId, Tuple},
    report::{Direction, ExpectsReply, Outcome, Phase, Pod, Scope},
};
use rules::owner::kube_proxy::NatChain;
use smol_str::SmolStr;

use super::{
    assessment::Assessment,
    decision::Decision,
    inference::Suspects,
    intent::{self, Intent},
    pods, words,
};
use crate::{
    attempt::{Attempt, InPod, PacketDrop, Transmission},
    diagnose::{counted, hook_query, inference, unseen},
};

/// How the path is known.
#[derive(Clone, Copy)]
pub enum Evidence<'a> {
    /// It was seen at each device, at each drop, and on both sides of each netfilter hook.
    Hooks,
    /// It was seen only at devices and drops.
    Tracepoints,
    /// No packet was sent. The rules predict each step, hooks included.
    Rules(&'a MatchedRules),
}

/// What a predicted SYN meets in the rules. For one that was seen, the trace or the evaluator tells.
pub struct MatchedRules {
    pub verdict: Option<Finding>,
    pub translation: Option<Finding>,
    /// Those that exempt it from conntrack, or end a nat chain without translating it.
    pub exemptions: Vec<Finding>,
    /// The chains that it enters in iptables' nat table.
    pub nat_chains: Vec<SmolStr>,
    /// Whether it is for an address of the node. A dump does not list those.
    pub is_for_node: bool,
    /// Whether IPVS sends it to another node without SNAT, under traffic policy Local.
    pub is_sent_astray: bool,
}

/// What the attempt's protocol and its packets are called in a sentence.
pub struct Names {
    pub protocol: &'static str,
    pub request: &'static str,
    pub answer: &'static str,
    pub refusal: &'static str,
}

#[derive(Clone)]
pub struct Case<'a> {
    pub evidence: Evidence<'a>,
    pub attempt: &'a Attempt,
    pub assessment: &'a Assessment<'a>,
    pub transmission: &'a Transmission<'a>,
    /// The SYN's, as it reached the node, or the pod that this case is about.
    tuple: Tuple,
    /// Whether this case is [about a pod](Self::in_pod).
    pub is_in_pod: bool,
    pub start: &'a Start,
    pub facts: Facts<'a>,
    pub intent: Option<Intent<'a>>,
    /// The rule that dropped or rejected.
    pub verdict: Option<Decision<'a>>,
    /// What can have, if no trace shows it. `verdict` is then the only one, or `None`.
    pub suspects: Suspects<'a>,
    /// What the counter of the only suspect did, if it has one.
    pub count: Option<Count>,
    /// The hook on which netfilter dropped the packet, where that had to be worked out.
    pub hook: Option<Hook>,
    /// The rule that made the DNAT.
    pub translation: Option<Decision<'a>>,
}

impl<'a> Case<'a> {
    pub fn new(
        attempt: &'a Attempt,
        assessment: &'a Assessment<'a>,
        start: &'a Start,
        facts: Facts<'a>,
        evidence: Evidence<'a>,
    ) -> Self {
        let facts = facts.of(attempt.protocol);
        let mut case = Self {
            evidence,
            attempt,
            assessment,
            transmission: assessment.transmission(),
            tuple: attempt.tuple,
            is_in_pod: false,
            start,
            facts,
            intent: None,
            verdict: None,
            suspects: Suspects::default(),
            count: None,
            hook: None,
            translation: None,
        };
        if case.tuple.source.ip.is_unspecified() {
            case.tuple.source.ip = pods::address_of_client(&case).unwrap_or(case.tuple.source.ip);
        }
        if let Evidence::Rules(rules) = evidence {
            case.verdict = rules.verdict.as_ref().map(Decision::predicted);
            case.translation = rules.translation.as_ref().map(Decision::predicted);
        } else {
            case.translation = case.traced_translation();
            case.find_verdict();
        }
        let stop = case.verdict.as_ref().zip(case.packet_drop()).map(|(verdict, dropped)| verdict.stop(&case, dropped));
        let owner = stop.and_then(|stop| stop.owner());
        case.verdict = case.verdict.take().map(|verdict| verdict.with_owner(owner));
        case.intent = Intent::find(&case);
        // This may read a large nat table, so it waits its turn, and is needless where another rule is to blame.
        let is_to_endpoint = case.intent.as_ref().and_then(|intent| intent.has_endpoint(case.target())) == Some(true);
        let is_needless = case.translation.is_some() || case.is_predicted() || is_to_endpoint && case.verdict.is_some();
        if !is_needless && attempt.phase == Phase::Handshake && !facts.is_waiting() {
            // Without it, a finder asks whether the target is one of kube-proxy's.
            case.translation = inference::infer_translation(&case.for_detail());
        }
        case
    }

    /// For questions whose answers cannot change which cause is given.
    pub fn for_detail(&self) -> Self {
        Self { facts: self.facts.for_detail(), ..self.clone() }
    }

    /// For questions that older recordings do not answer. Such a recording's cause is as sure without them as it was.
    pub fn lenient_with_old_recordings(&self) -> Self {
        const FIRST_EDITION_THAT_ASKS: u32 = 3;
        if self.start.questions < FIRST_EDITION_THAT_ASKS { self.for_detail() } else { self.clone() }
    }

    /// The same failure inside the endpoint's or the client's pod, which then stands where the node does. No hook is seen there, and no
    /// counter has been read before.
    pub fn in_pod(&self) -> Option<Self> {
        let InPod { namespace, tuple, transmission, .. } = self.assessment.in_pod.as_ref()?;
        let mut case = Self {
            evidence: Evidence::Tracepoints,
            transmission,
            tuple: *tuple,
            is_in_pod: true,
            facts: self.lenient_with_old_recordings().facts.inside(*namespace),
            verdict: None,
            suspects: Suspects::default(),
            count: None,
            hook: None,
            translation: None,
            ..self.clone()
        };
        if let Some(dropped) = case.netfilter_drop() {
            case.suspects = inference::find_suspects(&case, dropped);
            if let ([only], [], false) = (&case.suspects.all[..], &case.suspects.gaps[..], case.suspects.is_blind) {
                case.verdict = Some(Decision::inferred(only.finding));
            }
            case.hook = unseen::work_out_hook(&case, dropped);
        }
        case.translation = inference::infer_translation(&case.for_detail());
        Some(case)
    }

    fn traced_translation(&self) -> Option<Decision<'a>> {
        let Self { attempt, transmission, assessment, .. } = *self;
        let is_nat_verdict = |hit: &RuleHit| {
            hit.verdict == Verdict::Accept
                && hit.packet == TracedPacket::Syn { sequence: attempt.sequence, tuple: attempt.tuple }
                && (hit.table.backend == Backend::Nftables || hit.table.name == "nat")
        };
        // The nat chains run only for the transmission that makes the conntrack entry.
        let mut translated =
            assessment.transmissions.iter().filter(|other| other.dnat.is_some() && other.dnat == transmission.dnat);
        translated.find_map(|other| {
            Decision::for_syn(other.hits, self.facts.for_detail(), is_nat_verdict, |action| {
                matches!(action, Action::Dnat(_))
            })
        })
    }

    fn find_verdict(&mut self) {
        self.verdict =
            self.packet_drop().and_then(|dropped| Decision::for_drop(dropped, self.transmission.hits, self.facts));
        let Some(dropped) = self.netfilter_drop().filter(|dropped| dropped.is_on_node()) else { return };
        if self.verdict.is_none() {
            self.suspects = inference::find_suspects(self, dropped);
            counted::settle_verdict(self, dropped);
        }
        if !self.sees_hooks() {
            self.hook = unseen::work_out_hook(self, dropped);
        }
    }

    pub fn sees_hooks(&self) -> bool {
        !matches!(self.evidence, Evidence::Tracepoints)
    }

    pub fn is_predicted(&self) -> bool {
        matches!(self.evidence, Evidence::Rules(_))
    }

    /// The first rule with a wanted action that the SYN is known to have matched, by its table and base chain.
    pub fn matched_rule(
        &self,
        is_candidate: impl Fn(&TableId, &str) -> bool,
        is_wanted: impl Fn(&Action) -> bool,
    ) -> Option<Decision<'a>> {
        let exemptions = match self.evidence {
            Evidence::Rules(rules) => &rules.exemptions,
            _ if self.transmission.hits.is_empty() => &self.way_through_nat()?.exemptions,
            _ => {
                let is_hit = |hit: &RuleHit| hit.verdict != Verdict::Drop && is_candidate(&hit.table, &hit.base_chain);
                return Decision::for_syn(self.transmission.hits, self.facts, is_hit, is_wanted);
            }
        };
        exemptions.iter().map(Decision::predicted).find(|rule| {
            is_candidate(&rule.id.chain.table, rule.base_chain())
                && rule.summary().is_some_and(|it| is_wanted(&it.action))
        })
    }

    /// Whether the trace or the rules show that the SYN has been in such a chain.
    pub fn has_met(&self, chain: NatChain) -> bool {
        let mut hits = self.transmission.hits.iter();
        match self.evidence {
            Evidence::Rules(rules) => rules.nat_chains.iter().any(|name| chain.is(name)),
            _ if hits.len() > 0 => hits.any(|hit| hit.table.name == "nat" && chain.is(&hit.chain)),
            _ => self.way_through_nat().is_some_and(|it| it.nat_chains.iter().any(|name| chain.is(name))),
        }
    }

    fn way_through_nat(&self) -> Option<&'a Evaluation> {
        hook_query::evaluate_dnat(&self.for_detail(), self.target())
    }

    /// The name of the device that a dropped packet was to leave by.
    pub fn output_device<'s>(&'s self, dropped: PacketDrop<'s>) -> Option<&'s str> {
        let routed = || {
            let port = (!self.sees_hooks()).then(|| hook_query::routed_port(self, dropped))?;
            Some(&self.links()?.iter().find(|link| Some(link.name.as_str()) == port.name())?.name)
        };
        dropped
            .before
            .and_then(|before| before.output.as_ref())
            .map(|device| &device.name)
            .or_else(routed)
            .map(SmolStr::as_str)
    }

    /// Whether a trace showed the rule that dropped or rejected.
    pub fn is_verdict_traced(&self) -> bool {
        self.verdict.as_ref().is_some_and(Decision::is_traced)
    }

    /// Whether the trace or its own counter did.
    pub fn is_verdict_observed(&self) -> bool {
        self.verdict.as_ref().is_some_and(Decision::is_observed)
    }

    pub fn client(&self) -> Address {
        self.tuple.source
    }

    pub fn destination(&self) -> Address {
        self.tuple.destination
    }

    /// Where the SYN was bound in the end.
    pub fn target(&self) -> Address {
        self.transmission.dnat.unwrap_or(self.destination())
    }

    pub fn family(&self) -> Family {
        self.destination().family()
    }

    pub fn is_answered(&self) -> bool {
        self.assessment.outcome == Outcome::Answered
    }

    pub fn protocol(&self) -> Protocol {
        self.attempt.protocol
    }

    pub fn names(&self) -> Names {
        let protocol = self.protocol();
        Names {
            protocol: protocol.name(),
            request: if self.attempt.phase == Phase::Established { "segment" } else { protocol.request() },
            answer: protocol.answer(),
            refusal: protocol.refusal(),
        }
    }

    pub fn is_dns(&self) -> bool {
        self.attempt.is_dns() || self.intent.as_ref().and_then(|intent| intent.port).is_some_and(|port| port.is_dns)
    }

    /// `None` in TCP, and where a datagram needs no reply.
    pub fn expects_reply(&self) -> Option<ExpectsReply> {
        match self.is_dns() {
            true => Some(ExpectsReply::Dns),
            false => self.assessment.has_had_replies.then_some(ExpectsReply::EarlierReply),
        }
    }

    /// Whether an answer should have come, and none has.
    pub fn is_unanswered(&self) -> bool {
        self.assessment.outcome == Outcome::Unanswered
            && (self.protocol() == Protocol::Tcp || self.expects_reply().is_some())
    }

    /// Whether it was answered, or was not stopped and needs no answer.
    pub fn may_have_worked(&self) -> bool {
        self.is_answered() || self.assessment.outcome == Outcome::Unanswered && !self.is_unanswered()
    }

    /// Whether the host that it went to has refused it as for a port without a socket.
    pub fn is_port_closed(&self) -> bool {
        if self.protocol() == Protocol::Tcp {
            return self.transmission.reply_packet() == Some(Packet::Reset);
        }
        // The kernel limits the rate of its ICMP errors, so the drop may be all that there is.
        let is_turned_away =
            self.transmission.request.packet_drop().is_some_and(|dropped| dropped.reason() == "NO_SOCKET");
        let is_from_target = matches!(self.transmission.reply_packet(), Some(Packet::IcmpError(error))
            if error.meaning() == IcmpMeaning::PortUnreachable && [self.target().ip, self.destination().ip].contains(&error.sender));
        is_turned_away || is_from_target && self.netfilter_drop().is_none()
    }

    pub fn packet_drop(&self) -> Option<PacketDrop<'a>> {
        self.transmission.packet_drop().map(|dropped| PacketDrop { likely_hook: self.hook, ..dropped })
    }

    /// A drop by a verdict of netfilter's, on the node or in a pod.
    pub fn netfilter_drop(&self) -> Option<PacketDrop<'a>> {
        self.packet_drop().filter(|dropped| {
            dropped.reason() == "NETFILTER_DROP" || self.verdict.is_some() || self.is_refused_by_queue(*dropped)
        })
    }

    /// Whether a rule queued the packet, and the queue has no reader or no room.
    pub fn is_refused_by_queue(&self, dropped: PacketDrop) -> bool {
        self.is_freed_in("nf_queue", dropped)
    }

    /// Whether a queue's reader dropped the packet, or anything on that hook that came after it.
    pub fn is_dropped_after_queue(&self, dropped: PacketDrop) -> bool {
        self.is_freed_in("nf_reinject", dropped)
    }

    fn is_freed_in(&self, wanted: &str, dropped: PacketDrop) -> bool {
        let function = || self.lenient_with_old_recordings().facts.function(dropped.drop.location).known();
        dropped.reason() == "NOT_SPECIFIED" && function().is_some_and(|name| name == wanted)
    }

    /// A drop on the node that was not netfilter's.
    pub fn non_netfilter_drop(&self) -> Option<PacketDrop<'a>> {
        self.packet_drop().filter(|dropped| dropped.is_on_node() && self.netfilter_drop().is_none())
    }

    /// `None` if the devices are not known.
    pub fn links(&self) -> Option<&'a [Link]> {
        self.facts.links(()).known().map(Vec::as_slice)
    }

    pub fn link(&self, index: u32) -> Option<&'a Link> {
        self.links()?.iter().find(|link| link.index == index)
    }

    /// `None` if the node's addresses are not known.
    pub fn is_local(&self, ip: IpAddr) -> Option<bool> {
        Some(
            ip.is_loopback()
                || self.links()?.iter().flat_map(|link| &link.addresses).any(|address| address.addr() == ip),
        )
    }

    /// Whether the client is known to have asked for one of the node's own addresses.
    pub fn is_for_node(&self) -> bool {
        if let Evidence::Rules(rules) = self.evidence {
            return rules.is_for_node;
        }
        self.is_local(self.destination().ip) == Some(true)
            || self.transmission.dnat.is_none() && self.has_passed(Hook::Input)
    }

    pub fn has_passed(&self, hook: Hook) -> bool {
        self.transmission.request.bare().any(|event| event.place == Place::Passed(hook))
    }

    /// The hook in which the SYN is translated.
    pub fn nat_hook(&self) -> Hook {
        if self.transmission.is_client_local { Hook::Output } else { Hook::Prerouting }
    }

    /// The Service whose rules had their turn and did not translate the SYN.
    pub fn untranslated(&self) -> Option<&Intent<'a>> {
        let has_had_its_turn =
            if self.sees_hooks() { self.has_passed(self.nat_hook()) } else { unseen::is_past_nat(self) };
        let intent = self.intent.as_ref().filter(|it| it.wants_translation() && self.transmission.dnat.is_none());
        intent.filter(|_| has_had_its_turn || self.is_stopped_in_output_for_lack_of_endpoints())
    }

    /// For a client on the node, kube-proxy's filter rules are on the same hook as its nat rules.
    fn is_stopped_in_output_for_lack_of_endpoints(&self) -> bool {
        self.transmission.is_client_local
            && self.netfilter_drop().is_some_and(|it| it.is_on_node() && it.direction() == Direction::Request)
            && self.entry().is_some_and(|entry| entry.treatment != Treatment::Translate)
    }

    /// Whether the SYN met an entry from before this attempt, so that no nat chain ran for it.
    pub fn has_met_old_entry(&self) -> bool {
        // Its first SYN, which made the entry, is no longer kept.
        if self.attempt.evicted.is_some() {
            return false;
        }
        let states = || {
            self.assessment
                .transmissions
                .iter()
                .flat_map(|transmission| transmission.request.bare())
                .map(|seen| seen.conntrack)
        };
        // Without hooks, the first packet event with an entry may come after the SYN's own was confirmed.
        if !self.sees_hooks() {
            return unseen::has_skipped_nat(self);
        }
        states().any(|state| state == Conntrack::Confirmed) && !states().any(|state| state == Conntrack::New)
    }

    pub fn proxy(&self) -> Option<&'a ProxyRules> {
        self.facts.proxy(self.destination()).known()?.as_ref()
    }

    /// What serves Services on a node where kube-proxy has no rules.
    pub fn other_proxy(&self) -> Option<&'static OtherProxy> {
        OtherProxy::among(self.links()?)
            .filter(|_| self.facts.proxy(self.destination()).known().is_some_and(Option::is_none))
    }

    pub fn entry(&self) -> Option<&'a ProxyEntry> {
        intent::entry(self.proxy()?, self.is_for_node())
    }

    /// This node's name in the cluster.
    pub fn node_name(&self) -> &'a SmolStr {
        let lookup = self.facts.services(self.destination()).known();
        lookup.and_then(|lookup| lookup.node.as_ref()).unwrap_or(&self.start.node)
    }

    pub fn pod(&self) -> Option<Pod> {
        match self.intent.as_ref().and_then(|intent| intent.endpoint(self.target())) {
            Some(endpoint) => Some(Pod { name: endpoint.pod.clone()?, node: endpoint.node.clone() }),
            None => pods::target(self),
        }
    }

    /// Whose routes, rules and sockets this case is about.
    pub fn host(&self) -> &'static str {
        if self.is_in_pod { "the pod" } else { "this node" }
    }

    /// "10.32.2.2:8443 (pod dashboard on master2)".
    pub fn target_name(&self) -> String {
        match self.pod() {
            Some(pod) => format!("{} ({pod})", self.target()),
            None => words::address(self.target()),
        }
    }

    /// The namespace whose TCP got the SYN, if that is the node's or its pod's.
    pub fn server(&self) -> Option<(Scope, Namespace)> {
        let last = self.transmission.request.last()?;
        let is_stopped = self
            .transmission
            .request
            .packet_drop()
            .is_some_and(|dropped| dropped.is_on_the_way_in() || self.netfilter_drop().is_some());
        let has_arrived = match last.scope {
            Scope::Node if self.sees_hooks() => {
                self.has_passed(Hook::Input) && last.tunnel.is_none() && last.place != Place::Sent
            }
            // A SYN that waits for its next hop's address has vanished too.
            Scope::Node
                if unseen::has_vanished(self) && self.transmission.reply.is_empty() && self.intent.is_some() =>
            {
                last.tunnel.is_none()
                    && self
                        .listener(self.start.namespace, self.target())
                        .is_some_and(|it| it.is_full() || self.protocol() == Protocol::Udp)
            }
            Scope::Node => last.tunnel.is_none() && last.place != Place::Sent && self.is_local(self.target().ip)?,
            _ => true,
        };
        (has_arrived && !is_stopped).then_some((last.scope, last.namespace?))
    }

    /// `None` if the sockets are not known.
    pub fn listeners(&self, namespace: Namespace) -> Option<&'a [Listener]> {
        self.facts.inside(namespace).listeners(()).known().map(Vec::as_slice)
    }

    /// The socket that TCP would give a SYN for this address: a bound one before a wildcard.
    pub fn listener(&self, namespace: Namespace, address: Address) -> Option<&'a Listener> {
        let takers = self.listeners(namespace)?.iter().filter(|listener| listener.takes(address));
        takers.min_by_key(|listener| (listener.address.ip.is_unspecified(), !listener.is_full()))
    }

    /// The socket that took the SYN.
    pub fn taker(&self) -> Option<SocketId> {
        let (_, namespace) = self.server()?;
        match self.transmission.reply.first() {
            Some(reply) if !reply.packet.is_answer() => None,
            reply => {
                reply.and_then(|reply| reply.listener).or_else(|| Some(self.listener(namespace, self.target())?.socket))
            }
        }
    }

    pub fn is_taken_on_node(&self) -> bool {
        let has_answered = self.transmission.has_answer() && self.transmission.reply.is_made_on_node();
        has_answered || matches!(self.server(), Some((Scope::Node, _))) && self.taker().is_some()
    }

    /// "nginx (pid 7)", or "a process".
    pub fn owner_name(&self, socket: SocketId) -> String {
        self.facts.owner(socket).known().map_or_else(|| "a process".into(), ToString::to_string)
    }

    /// The endpoint that the SYN was translated to. A prediction may know that there is one, and not which.
    pub fn known_dnat(&self) -> Option<Address> {
        self.transmission.dnat.filter(|target| !target.ip.is_unspecified())
    }

    /// The command that follows this attempt on another node.
    pub fn watch_command(&self) -> String {
        match &self.intent {
            Some(intent) if intent.port.is_some() => {
                format!("kptrace watch --service {}", model::text::word(&intent.service.name.to_string()))
            }
            _ => format!("kptrace watch --port {} --to {}", self.target().port, self.target().ip),
        }
    }

    /// The node that the endpoint is on, in words.
    pub fn far_node(&self) -> String {
        let node = self.intent.as_ref().and_then(|intent| intent.endpoint(self.target())?.node.as_ref());
        node.map_or_else(|| format!("the machine that has {}", self.target().ip), ToString::to_string)
    }
}

impl PacketDrop<'_> {
    /// "SYN", or "VXLAN packet that carries the SYN-ACK".
    pub(super) fn packet_name(&self) -> String {
        match self.seen.tunnel {
            Some(tunnel) => format!("{} packet that carries the {}", tunnel.kind, self.seen.packet),
            None => self.seen.packet.to_string(),
        }
    }

    pub(super) fn device_name(&self) -> &str {
        self.seen.event.input.as_ref().map_or("its device", |device| &device.name)
    }
}
