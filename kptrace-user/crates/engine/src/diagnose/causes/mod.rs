//! The causes, one to a file, each with its finders, evidence, words and fix.

mod accept_queue_full;
mod address_not_served;
mod asymmetric_route;
mod bad_checksum;
mod conntrack_clash;
mod conntrack_full;
mod failed_connect;
mod firewall;
mod foreign_dnat;
mod forwarding_disabled;
mod fragments_lost;
mod hairpin_off;
mod ignored_syn;
mod in_pod;
mod ipsec_policy;
mod kernel_drop;
mod martian_source;
mod neighbour_table_full;
mod neighbour_unreachable;
mod network_policy;
mod no_endpoints;
mod no_listener;
mod no_local_endpoints;
mod no_reply;
mod no_route;
mod no_servers;
mod not_masqueraded;
mod protocol_mismatch;
mod proxy_not_visible;
mod receive_buffer_full;
mod remote_error;
mod reply_lost;
mod reply_misrouted;
mod reply_not_translated;
mod reply_wrong_source;
mod reset;
mod reverse_path_filter;
mod routing_loop;
mod rules_missing;
mod server_silent;
mod snat_exhausted;
mod source_range;
mod stale_conntrack;
mod stale_rule;
mod target_port_closed;
mod tc_drop;
mod tunnel;
mod untracked;
mod wrong_mac;
mod wrong_pod;
mod wrong_service_port;

use std::sync::LazyLock;

use model::report::{Cause, CauseCode, Certainty, Direction, Fix, Service};

use super::{
    assessment::Extent,
    case::{Case, Names},
    decision::Basis,
    ranking::{self, Finder, Stage},
};
use crate::attempt::PacketDrop;

pub use forwarding_disabled::forwarding_switch;

/// The Service that a cause is about, although the destination is none of its ports.
pub fn service_missed(case: &Case, code: CauseCode) -> Option<Service> {
    match code {
        CauseCode::WrongServicePort => wrong_service_port::service_at_address(case),
        CauseCode::ProtocolMismatch => protocol_mismatch::service(case),
        _ => None,
    }
}

/// Each list is in the order of its finders' ranks.
pub fn finders(extent: Extent) -> &'static [&'static Finder] {
    match extent {
        Extent::Node => &ALL_FINDERS,
        Extent::Connect => &[&failed_connect::FINDER],
        Extent::ClientPod => &[&in_pod::IN_CLIENT],
        Extent::Reply => &[&asymmetric_route::FINDER],
        Extent::Established => &OF_DROPPED_SEGMENT,
        Extent::Nothing => &[],
    }
}

/// Those that need nothing but the drop of one packet.
static OF_DROPPED_SEGMENT: LazyLock<Vec<&Finder>> = LazyLock::new(|| {
    let by_file = [
        bad_checksum::FINDERS,
        firewall::FINDERS,
        forwarding_disabled::FINDERS,
        &[in_pod::BY_RULE],
        kernel_drop::FINDERS,
        network_policy::FINDERS,
        reverse_path_filter::FINDERS,
        tc_drop::FINDERS,
    ];
    ranking::sorted(by_file.into_iter().flatten())
});

pub static ALL_FINDERS: LazyLock<Vec<&Finder>> = LazyLock::new(|| {
    let by_file = [
        accept_queue_full::FINDERS,
        address_not_served::FINDERS,
        bad_checksum::FINDERS,
        conntrack_clash::FINDERS,
        conntrack_full::FINDERS,
        firewall::FINDERS,
        foreign_dnat::FINDERS,
        forwarding_disabled::FINDERS,
        fragments_lost::FINDERS,
        hairpin_off::FINDERS,
        ignored_syn::FINDERS,
        in_pod::FINDERS,
        ipsec_policy::FINDERS,
        kernel_drop::FINDERS,
        martian_source::FINDERS,
        neighbour_table_full::FINDERS,
        neighbour_unreachable::FINDERS,
        network_policy::FINDERS,
        no_endpoints::FINDERS,
        no_listener::FINDERS,
        no_local_endpoints::FINDERS,
        no_reply::FINDERS,
        no_route::FINDERS,
        no_servers::FINDERS,
        not_masqueraded::FINDERS,
        protocol_mismatch::FINDERS,
        receive_buffer_full::FINDERS,
        proxy_not_visible::FINDERS,
        remote_error::FINDERS,
        reply_lost::FINDERS,
        reply_misrouted::FINDERS,
        reply_not_translated::FINDERS,
        reply_wrong_source::FINDERS,
        reset::FINDERS,
        reverse_path_filter::FINDERS,
        routing_loop::FINDERS,
        rules_missing::FINDERS,
        server_silent::FINDERS,
        snat_exhausted::FINDERS,
        source_range::FINDERS,
        stale_conntrack::FINDERS,
        stale_rule::FINDERS,
        target_port_closed::FINDERS,
        tc_drop::FINDERS,
        tunnel::FINDERS,
        untracked::FINDERS,
        wrong_mac::FINDERS,
        wrong_pod::FINDERS,
        wrong_service_port::FINDERS,
    ];
    ranking::sorted(by_file.into_iter().flatten())
});
