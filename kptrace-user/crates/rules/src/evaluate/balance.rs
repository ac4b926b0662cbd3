//! Predicts the way of a SYN that IPVS takes at the end of INPUT, and that of its reply.

use model::{facts::ipvs::VirtualService, net::Hook};

use super::{
    AddressType, Branch, Connection, Device, End, MarkBits, Outcome, Packet, Route, Stage, Tracking, Translation,
    Truth,
    hook::{continue_passed, through},
    walk::Budget,
};
use crate::Ruleset;

/// Shares `branch` among the servers by their weights. A branch that ends in FORWARD is one whose
/// reply is stopped there, and one that ends in OUTPUT having passed has no route.
pub fn balance<'d>(
    rules: &'d Ruleset,
    branch: &Branch<'d>,
    service: &VirtualService,
    route: impl Fn(&Branch) -> Route,
) -> Vec<Branch<'d>> {
    let total: f64 = service.usable_servers().map(|server| f64::from(server.weight)).sum();
    let (mut branches, budget) = (Vec::new(), &mut Budget::new());
    for server in service.usable_servers() {
        let mut branch =
            Branch { probability: branch.probability * f64::from(server.weight) / total, ..branch.clone() };
        branch.packet.destination = End::new(server.address, Some(AddressType::Remote));
        branch.packet.is_from_ipvs = Truth::Yes;
        match route(&branch) {
            Route::Local => {
                branch.packet.destination.address_type = Some(AddressType::Local);
                branches.push(branch);
            }
            Route::Nowhere => branches.push(Branch { hook: Hook::Output, ..branch }),
            Route::Forward(device, _) | Route::Unknown(device) => branches.extend(send(rules, branch, device, budget)),
        }
    }
    branches
}

fn send<'d>(rules: &'d Ruleset, mut branch: Branch<'d>, device: Device, budget: &mut Budget) -> Vec<Branch<'d>> {
    let (client, arrival) = (branch.packet.source, std::mem::replace(&mut branch.packet.input, Device::Absent));
    branch.packet.output = device;
    // IPVS comes ahead of INPUT's nat chain, so the source is still to be translated.
    if let Tracking::Tracked(connection) = &mut branch.packet.tracking {
        connection.snat = Translation::Pending;
    }
    let sent = continue_passed(through(rules, Hook::Output, branch, budget), |branch| {
        through(rules, Hook::Postrouting, branch, budget)
    });
    continue_passed(sent, |request| reply(rules, request, client, &arrival, budget))
}

fn reply<'d>(
    rules: &'d Ruleset,
    request: Branch<'d>,
    client: End,
    way: &Device,
    budget: &mut Budget,
) -> Vec<Branch<'d>> {
    let syn = &request.packet;
    let tracking = match syn.tracking {
        Tracking::Tracked(connection) => Tracking::Tracked(Connection { stage: Stage::Reply, ..connection }),
        other => other,
    };
    let packet = Packet {
        input: syn.output.clone(),
        output: way.clone(),
        mark: MarkBits::ZERO,
        tracking,
        ..Packet::new(syn.family, syn.kind.answer(), syn.destination, client)
    };
    let ends = through(rules, Hook::Forward, Branch { packet, ..request.clone() }, budget).into_iter();
    ends.map(|end| match end.outcome {
        Outcome::Passed => Branch { assumptions: end.assumptions, ..request.clone() },
        _ => {
            let (source, destination) = (syn.source, syn.destination);
            Branch { packet: Packet { source, destination, is_from_ipvs: Truth::Yes, ..end.packet }, ..end }
        }
    })
    .collect()
}
