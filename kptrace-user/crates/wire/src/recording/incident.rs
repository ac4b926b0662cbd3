//! An `incident` line.

use model::incident;

use super::{
    Base64,
    events::{Conntrack, Device, IcmpError, Place, Selected, Tunnel},
};
use crate::{
    json::Direction,
    net::{Mark, Moment, Namespace, Tuple},
};

frozen! {
    struct Incident = incident::Incident {
        time: Moment,
        kind: Kind,
        connection: Connection,
        direction: Direction,
        segment: Segment,
        sender: Sender,
        tuple: Tuple,
        tunnel: Option<Tunnel>,
        place: Place,
        namespace: Option<Namespace>,
        device: Option<Device>,
        input_index: u32,
        mark: Mark,
        conntrack: Conntrack,
        headers: Base64,
    }

    enum Kind = incident::Kind {
        Retransmission,
        Gap,
        ZeroWindow,
        Progress,
        Reset,
        Drop,
        IcmpError { error: IcmpError, mtu: u16 },
        NewEntry,
        Untranslated,
    }

    struct Connection = incident::Connection {
        tuple: Tuple,
        translated: Tuple,
        sequence: Option<u32>,
        first_seen: Moment,
        selected: Selected,
    }

    struct Segment = incident::Segment {
        sequence: u32,
        acknowledged: Option<u32>,
        size: u16,
        length: u16,
        time_to_live: u8,
    }

    struct Sender = incident::Sender {
        next: u32,
        acknowledged: u32,
        stuck_at: u32,
        stuck_since: Moment,
        largest_passed: u16,
        time_to_live: u8,
    }
}
