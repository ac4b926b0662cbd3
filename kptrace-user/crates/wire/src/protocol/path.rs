//! A report's path as it travels: each step as what differs from the one before.
//!
//! Reading these is most of a client's work, so each is applied to its step as it is parsed.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use jiff::{SignedDuration, Timestamp};
use model::{
    net::{Address, Mark},
    report::{Report, Scope, Step, StepPacket, StepPlace, StepTunnel, StepVerdict},
};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
    ser::SerializeMap,
};
use smol_str::SmolStr;

use crate::{Frozen, json, net, recording::Base64};

/// More than any path has, and little enough that a message cannot take much memory.
const MAX_STEPS: usize = 512;
/// A node's usual share of a handshake.
const USUAL_STEPS: usize = 16;
/// Stands for the attempt's own address, until a step changes it.
const AS_IT_CAME: Address = Address { ip: IpAddr::V4(Ipv4Addr::UNSPECIFIED), port: 0 };

/// The steps' times count from the epoch, which stands for the attempt's time.
#[derive(Debug)]
pub struct Path(Vec<Step>);

/// `StepPlace`, in a form that is read without backtracking.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Received,
    Sent,
    Kernel,
    Hook(net::Hook),
}

/// A step after the one before it.
struct Changes<'a>(&'a Step, &'a Step);

/// Turns the step before into the next.
struct Applier<'a>(&'a mut Step);

/// Declares each field of a step once: its name on the wire and in [`Step`], and the ways there and back.
macro_rules! changes {
    ($($name:ident: $type:ty = $field:ident, $pack:expr, $unpack:expr;)*) => {
        #[derive(Deserialize)]
        #[serde(field_identifier)]
        #[allow(non_camel_case_types)]
        enum Field {
            ns,
            $($name,)*
            #[serde(other)]
            Later,
        }

        impl Serialize for Changes<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let (Self(last, next), mut map) = (self, serializer.serialize_map(None)?);
                map.serialize_entry("ns", &(last.time.duration_until(next.time).as_nanos() as i64))?;
                $(if let Some(changed) = (last.$field != next.$field).then(|| next.$field.clone()).map($pack) {
                    map.serialize_entry::<_, $type>(stringify!($name), &changed)?;
                })*
                map.end()
            }
        }

        impl<'de> Visitor<'de> for Applier<'_> {
            type Value = ();

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a step")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
                while let Some(field) = map.next_key()? {
                    match field {
                        Field::ns => {
                            let later = self.0.time.checked_add(SignedDuration::from_nanos(map.next_value()?));
                            self.0.time = later.map_err(A::Error::custom)?;
                        }
                        $(Field::$name => self.0.$field = map.next_value::<$type>().map($unpack)?,)*
                        Field::Later => _ = map.next_value::<IgnoredAny>()?,
                    }
                }
                Ok(())
            }
        }
    };
}

changes! {
    scope: json::Scope = scope, pack, Frozen::into_model;
    at: Place = place, pack_place, unpack_place;
    packet: json::StepPacket = packet, pack, Frozen::into_model;
    verdict: json::StepVerdict = verdict, pack, Frozen::into_model;
    input: Option<SmolStr> = in_device, same, same;
    output: Option<SmolStr> = out_device, same, same;
    from: SocketAddr = source, socket, Address::from;
    to: SocketAddr = destination, socket, Address::from;
    mark: net::Mark = mark, pack, Frozen::into_model;
    tunnel: Option<(net::TunnelKind, SocketAddr, SocketAddr)> = tunnel,
        |tunnel| tunnel.map(|it| (pack(it.kind), socket(it.source), socket(it.destination))),
        |tunnel| tunnel.map(|(kind, from, to)| StepTunnel { kind: kind.into_model(), source: from.into(), destination: to.into() });
    icmp: Option<String> = icmp, same, same;
    drop_reason: Option<SmolStr> = drop_reason, same, same;
    headers: Base64 = headers, pack, Frozen::into_model;
}

impl Path {
    pub fn of(report: &Report, keeps_headers: bool) -> Self {
        let mut steps = report.path.clone();
        steps.iter_mut().take_while(|it| it.source == report.client).for_each(|it| it.source = AS_IT_CAME);
        steps
            .iter_mut()
            .take_while(|it| it.destination == report.destination)
            .for_each(|it| it.destination = AS_IT_CAME);
        for step in &mut steps {
            step.time = Timestamp::from_duration(report.time.duration_until(step.time)).unwrap_or_default();
            if !keeps_headers {
                step.headers.clear();
            }
        }
        Self(steps)
    }

    /// `None` if a time is impossible.
    pub fn into_steps(self, time: Timestamp, client: Address, destination: Address) -> Option<Vec<Step>> {
        let Self(mut steps) = self;
        steps.iter_mut().take_while(|it| it.source == AS_IT_CAME).for_each(|it| it.source = client);
        steps.iter_mut().take_while(|it| it.destination == AS_IT_CAME).for_each(|it| it.destination = destination);
        for step in &mut steps {
            step.time = time.checked_add(step.time.as_duration()).ok()?;
        }
        Some(steps)
    }
}

impl Serialize for Path {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let first = before_path();
        serializer.collect_seq([&first].into_iter().chain(&self.0).zip(&self.0).map(|(last, next)| Changes(last, next)))
    }
}

impl<'de> Deserialize<'de> for Path {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::with_capacity(USUAL_STEPS)))
    }
}

impl<'de> Visitor<'de> for Path {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a path")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut steps: A) -> Result<Self, A::Error> {
        let mut step = before_path();
        while steps.next_element_seed(Applier(&mut step))?.is_some() {
            if self.0.len() == MAX_STEPS {
                return Err(A::Error::custom("the path is too long"));
            }
            // Doubling would leave much of the memory that is allowed unused.
            if self.0.len() == self.0.capacity() {
                self.0.reserve_exact(USUAL_STEPS / 2);
            }
            self.0.push(step.clone());
        }
        Ok(self)
    }
}

impl<'de> DeserializeSeed<'de> for Applier<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

/// What the first step is compared with.
fn before_path() -> Step {
    Step {
        time: Timestamp::UNIX_EPOCH,
        node: None,
        scope: Scope::Node,
        place: StepPlace::Received,
        packet: StepPacket::Syn,
        verdict: StepVerdict::Passed,
        in_device: None,
        out_device: None,
        source: AS_IT_CAME,
        destination: AS_IT_CAME,
        mark: Mark(0),
        tunnel: None,
        icmp: None,
        drop_reason: None,
        headers: Default::default(),
    }
}

fn pack<F: Frozen>(value: F::Model) -> F {
    F::from_model(&value)
}

fn same<T>(value: T) -> T {
    value
}

pub fn socket(address: Address) -> SocketAddr {
    SocketAddr::new(address.ip, address.port)
}

fn pack_place(place: StepPlace) -> Place {
    match place {
        StepPlace::Received => Place::Received,
        StepPlace::Sent => Place::Sent,
        StepPlace::Kernel => Place::Kernel,
        StepPlace::Hook(hook) => Place::Hook(pack(hook)),
    }
}

fn unpack_place(place: Place) -> StepPlace {
    match place {
        Place::Received => StepPlace::Received,
        Place::Sent => StepPlace::Sent,
        Place::Kernel => StepPlace::Kernel,
        Place::Hook(hook) => StepPlace::Hook(hook.into_model()),
    }
}
