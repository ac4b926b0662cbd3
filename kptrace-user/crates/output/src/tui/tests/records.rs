//! The records that the tests show.

use jiff::{SignedDuration, Timestamp, civil, tz::TimeZone};
use model::{
    facts::{
        cluster::Source,
        rules::{Backend, TableFamily},
    },
    net::Protocol,
    net::{Address, Hook, Mark},
    report::*,
};

/// It is in the local time zone, as the screen is, so that snapshots hold in any.
pub fn at(second: i64) -> Timestamp {
    let start = TimeZone::system().to_timestamp(civil::datetime(2026, 3, 2, 13, 0, 0, 0)).unwrap();
    start + SignedDuration::from_secs(second)
}

pub fn status(event: StatusEvent) -> Record {
    Record::Status(Status { time: at(0), node: "master1".into(), event })
}

pub fn start() -> Record {
    status(StatusEvent::Start(Setup {
        protocols: Protocol::FOLLOWED.into(),
        version: "0.1.0".into(),
        kernel: "6.8.0".into(),
        selection: "any NodePort".into(),
        ports: Vec::new(),
        services: "the API server https://192.168.50.1:6443".into(),
        hooks: true,
        rule_trace: true,
        proxy_mode: Some("iptables-nft".into()),
    }))
}

pub fn attempt(report: Report) -> Record {
    Record::Attempt(report.into())
}

/// For a minute, a Service fails at one of its three endpoints. One SYN goes to a closed port.
pub fn incident() -> Vec<Record> {
    let web = (0..90).map(|number| match number % 3 {
        2 => dropped(number, i64::from(number * number) / 135),
        pod => answered(number, i64::from(number * number) / 135, pod),
    });
    [refused(90, 0, 30999)].into_iter().chain(web).map(attempt).collect()
}

pub fn answered(number: u32, second: i64, pod: u32) -> Report {
    let (client, destination) =
        (address(&format!("192.168.50.100:{}", 40000 + number % 20000)), address("192.168.50.11:30080"));
    let (time, endpoint) = (at(second), address(&format!("10.32.{}.2:8080", pod + 1)));
    let step = |place, packet, (source, destination), devices: (&str, &str)| Step {
        time,
        node: None,
        scope: Scope::Node,
        place,
        packet,
        verdict: StepVerdict::Passed,
        in_device: (!devices.0.is_empty()).then(|| devices.0.into()),
        out_device: (!devices.1.is_empty()).then(|| devices.1.into()),
        source,
        destination,
        mark: Mark(0),
        tunnel: None,
        icmp: None,
        drop_reason: None,
        headers: Default::default(),
    };
    let (syn, reply, hook) = (StepPacket::Syn, StepPacket::SynAck, StepPlace::Hook);
    Report {
        id: format!("run-{number}").into(),
        time,
        node: "master1".into(),
        protocol: Protocol::Tcp,
        udp: None,
        syns: 1,
        sequence: Some(number),
        hops: Vec::new(),
        ipvs: None,
        client,
        destination,
        dnat: Some(endpoint),
        snat: None,
        handled_by: HandledBy::Dnat,
        outcome: Outcome::Answered,
        reply_microseconds: Some(180),
        service: Some(Service { name: "shop/web".parse().unwrap(), port_name: None, source: Source::Api }),
        pod: Some(Pod {
            name: format!("shop/web-{pod}").parse().unwrap(),
            node: Some(format!("master{}", pod + 1).into()),
        }),
        client_pod: None,
        listener: None,
        cause: None,
        rule: None,
        notes: Vec::new(),
        path: vec![
            step(StepPlace::Received, syn, (client, destination), ("eth0", "")),
            step(hook(Hook::Prerouting), syn, (client, endpoint), ("eth0", "")),
            step(hook(Hook::Forward), syn, (client, endpoint), ("eth0", "flannel.1")),
            step(hook(Hook::Postrouting), syn, (client, endpoint), ("", "flannel.1")),
            step(StepPlace::Sent, syn, (client, endpoint), ("", "flannel.1")),
            step(StepPlace::Received, reply, (endpoint, client), ("flannel.1", "")),
            step(StepPlace::Sent, reply, (destination, client), ("", "eth0")),
        ],
    }
}

pub fn dropped(number: u32, second: i64) -> Report {
    let mut report = answered(number, second, 2);
    report.path.truncate(3);
    (report.path[2].verdict, report.path[2].drop_reason) = (StepVerdict::Dropped, Some("NETFILTER_DROP".into()));
    let rules = ["-A FORWARD -j DOCKER-USER", "-A FORWARD -d 10.32.3.0/24 -j DROP", "-A FORWARD -j KUBE-FORWARD"];
    let rule = Rule {
        backend: Backend::IptablesNft,
        family: TableFamily::Ip,
        table: "filter".into(),
        chain: "FORWARD".into(),
        policy: false,
        position: Some(2),
        handle: Some(17),
        comment: None,
        text: Some(rules[1].into()),
        is_translation: false,
        neighbours: (1..).zip(rules.map(String::from)).collect(),
    };
    let fix = Fix {
        summary: "Accept this traffic ahead of the rule, or delete the rule.".into(),
        command: Some(
            "iptables -I FORWARD 2 -p tcp -m conntrack --ctstate DNAT --ctorigdstport 30080 -j ACCEPT".into(),
        ),
        undo: Some("iptables -D FORWARD 2".into()),
        persistence: Some("It does not survive a reboot.".into()),
    };
    let why = "This node translates the SYN to 10.32.3.2:8080, then rule 2 of iptables-nft filter/FORWARD drops it.";
    Report {
        outcome: Outcome::Dropped,
        reply_microseconds: None,
        cause: Some(Cause { fix, ..cause(CauseCode::FirewallDrop, why, "The kernel's trace names the rule.") }),
        rule: Some(rule),
        notes: vec![Note { code: NoteCode::InputRuleIrrelevant, summary: "An INPUT rule has no effect here.".into() }],
        ..report
    }
}

pub fn refused(number: u32, second: i64, port: u16) -> Report {
    let mut report = answered(number, second, 0);
    report.path.truncate(1);
    (report.destination.port, report.path[0].destination.port) = (port, port);
    Report {
        outcome: Outcome::Refused,
        handled_by: HandledBy::None,
        dnat: None,
        service: None,
        pod: None,
        cause: Some(cause(CauseCode::NoListener, "Nothing listens on this port.", "The node sent a reset.")),
        ..report
    }
}

fn cause(code: CauseCode, summary: &str, evidence: &str) -> Cause {
    Cause {
        phase: Default::default(),
        culprit: None,
        code,
        certainty: Certainty::Observed,
        direction: Direction::Request,
        node: None,
        hook: None,
        summary: summary.into(),
        evidence: vec![evidence.into()],
        fix: Fix { summary: "Check the port.".into(), ..Fix::default() },
    }
}

fn address(text: &str) -> Address {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}
