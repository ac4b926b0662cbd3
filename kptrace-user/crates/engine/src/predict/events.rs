//! The packet events that a trace would show of one branch.

use model::{
    event::{CodeLocation, Conntrack, Device, Drop, Packet, PacketEvent, Place, Selected, Udp},
    net::{Hook, Mark, Protocol, Tuple},
};
use rules::evaluate::{self, Branch, Effect, Outcome, Progress, Tracking};

use super::{assumptions::Assumptions, ipvs::is_balanced, node::Way};

pub fn of(assumptions: &Assumptions, branch: &Branch) -> Vec<PacketEvent> {
    let mut path = Events::new(assumptions, branch);
    if branch.progress == Progress::BeforeHook {
        path.choose_devices(Hook::Prerouting);
        path.add(Place::Received);
    }
    for &hook in hooks(branch) {
        match hook {
            Hook::Forward if is_balanced(branch) => path.turn_into_reply(),
            _ => path.choose_devices(hook),
        }
        path.cross(hook);
    }
    path.end_outside_rules();
    path.events
}

struct Events<'a> {
    assumptions: &'a Assumptions<'a>,
    branch: &'a Branch<'a>,
    /// The packet as it is now.
    packet: PacketEvent,
    events: Vec<PacketEvent>,
}

impl<'a> Events<'a> {
    fn new(assumptions: &'a Assumptions<'a>, branch: &'a Branch<'a>) -> Self {
        let (start, arriving) = (&assumptions.outside.start, &assumptions.packet);
        let is_udp = assumptions.outside.protocol == Protocol::Udp;
        let packet = PacketEvent {
            time: start.clock.moment,
            place: Place::Received,
            namespace: Some(start.namespace),
            buffer: 0,
            sequence: 0,
            packet: if is_udp { Packet::Datagram } else { Packet::Syn },
            tuple: Tuple {
                source: assumptions.address(arriving.source),
                destination: assumptions.address(arriving.destination),
            },
            tunnel: None,
            origin: None,
            conntrack: Conntrack::None,
            input: None,
            output: None,
            mark: Mark(0),
            selected: Selected::Yes,
            listener: None,
            server: None,
            mss: None,
            udp: is_udp.then(Udp::default),
            headers: Default::default(),
        };
        Self { assumptions, branch, packet, events: Vec::new() }
    }

    fn device(&self, device: &evaluate::Device) -> Option<Device> {
        let evaluate::Device::Named(name) = device else { return None };
        let link = self.assumptions.node?.links.iter().find(|link| link.name == *name)?;
        Some(Device { index: link.index, name: name.clone(), mtu: 0 })
    }

    fn arrival(&self) -> Option<Device> {
        self.device(&self.assumptions.packet.input)
    }

    /// The device by which the SYN leaves. A branch that ends with its reply has it as its input.
    fn departure(&self) -> Option<Device> {
        let packet = &self.branch.packet;
        self.device(if packet.kind.is_answer() { &packet.input } else { &packet.output })
    }

    fn choose_devices(&mut self, hook: Hook) {
        (self.packet.input, self.packet.output) = match hook {
            Hook::Prerouting | Hook::Input => (self.arrival(), None),
            Hook::Forward => (self.arrival(), self.departure()),
            Hook::Output | Hook::Postrouting => (None, self.departure()),
        };
    }

    fn turn_into_reply(&mut self) {
        let client = self.assumptions.address(self.assumptions.packet.source);
        (self.packet.input, self.packet.output) = (self.departure(), self.arrival());
        (self.packet.packet, self.packet.mark) =
            (if self.packet.udp.is_some() { Packet::Reply } else { Packet::SynAck }, Mark(0));
        self.packet.tuple = Tuple { source: self.packet.tuple.destination, destination: client };
    }

    fn cross(&mut self, hook: Hook) {
        self.add(Place::Entered(hook));
        self.apply_rules(hook);
        let (branch, is_last) = (self.branch, hook == self.branch.hook);
        if is_last
            && (branch.outcome != Outcome::Passed && branch.progress == Progress::InHook || self.is_refused_by_ipvs())
        {
            return self.add_drop("NETFILTER_DROP");
        }
        // IPVS takes the packet inside INPUT, unless its server is the node itself.
        if !(hook == Hook::Input && is_balanced(branch) && !is_last) {
            self.add(Place::Passed(hook));
        }
    }

    fn apply_rules(&mut self, hook: Hook) {
        let (assumptions, branch) = (self.assumptions, self.branch);
        for step in branch.steps.iter().filter(|step| step.hook == hook) {
            match step.effect {
                Effect::Mark { to, .. } => self.packet.mark = to.exact().unwrap_or(self.packet.mark),
                Effect::Snat(to) => self.packet.tuple.source = assumptions.address(to),
                _ => {}
            }
        }
        if hook == if is_balanced(branch) { Hook::Input } else { Hook::Prerouting } {
            self.packet.tuple.destination = assumptions.address(branch.packet.destination);
        }
        // The raw table, and any chain of its priority, comes before conntrack.
        let is_stopped_in_raw =
            branch.outcome != Outcome::Passed && branch.decider().is_some_and(|step| step.rule.base.priority < -200);
        self.packet.conntrack = match branch.packet.tracking {
            _ if is_stopped_in_raw && branch.hook == Hook::Prerouting => Conntrack::None,
            Tracking::Tracked(_) => Conntrack::New,
            Tracking::Untracked => Conntrack::Untracked,
            Tracking::Invalid | Tracking::Unknown => Conntrack::Opaque,
        };
    }

    fn is_refused_by_ipvs(&self) -> bool {
        self.assumptions.virtual_service(self.branch).is_some_and(|service| service.lack().is_some())
    }

    /// IP's hooks let it pass, and a device's or a bridge's chains, or the rest of a live node, do not.
    fn end_outside_rules(&mut self) {
        let (assumptions, branch) = (self.assumptions, self.branch);
        match (branch.outcome, branch.hook) {
            _ if branch.progress != Progress::InHook => self.add_drop("NETFILTER_DROP"),
            (Outcome::Passed, Hook::Prerouting) if assumptions.is_forwarding_off => self.add_drop("IP_INADDRERRORS"),
            (Outcome::Passed, Hook::Prerouting) => self.add_drop("IP_INNOROUTES"),
            (Outcome::Passed, Hook::Output) if matches!(assumptions.way(&branch.packet), Some(Way::Nowhere)) => {
                self.add_drop("IP_OUTNOROUTES")
            }
            // IPVS sends the SYN on by itself, but its reply must be forwarded.
            (Outcome::Passed, Hook::Postrouting) if is_balanced(branch) && assumptions.is_forwarding_off => {
                self.turn_into_reply();
                self.packet.output = None;
                self.add(Place::Passed(Hook::Prerouting));
                self.add_drop("IP_INADDRERRORS");
            }
            _ => {}
        }
    }

    fn add_drop(&mut self, reason: &str) {
        self.add(Place::Dropped(Drop {
            reason: Some(reason.into()),
            location: CodeLocation(0),
            destination_mac: None,
        }));
    }

    fn add(&mut self, place: Place) {
        self.events.push(PacketEvent { place, ..self.packet.clone() });
    }
}

/// The hooks that a branch goes through.
fn hooks(branch: &Branch) -> &'static [Hook] {
    const BY_IPVS: [Hook; 5] = [Hook::Prerouting, Hook::Input, Hook::Output, Hook::Postrouting, Hook::Forward];
    match branch.hook {
        _ if branch.progress == Progress::BeforeHook => &[],
        // The last of these is the reply's.
        last if is_balanced(branch) => &BY_IPVS[..=BY_IPVS.iter().position(|hook| *hook == last).unwrap_or(0)],
        Hook::Input => &[Hook::Prerouting, Hook::Input],
        Hook::Forward => &[Hook::Prerouting, Hook::Forward],
        Hook::Postrouting => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        Hook::Prerouting | Hook::Output => &[Hook::Prerouting],
    }
}
