//! An observation as what differs from the one before it. Most fields stay the same along a packet's
//! path, so this makes a recording several times smaller and quicker to read.

use std::fmt;

use base64::{display::Base64Display, prelude::*};
use bytes::Bytes;
use model::{
    event::{PacketEvent, RuleHit},
    time::Moment,
};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, Visitor},
};
use serde_json::Value;
use smol_str::SmolStr;

use super::{
    events::{Conntrack, Device, Packet, Place, Selected, TracedPacket, Tunnel, Udp, Verdict},
    facts::TableId,
};
use crate::{
    Frozen,
    line::is_unknown_value,
    net::{Address, Mark, Namespace, SocketId, Tuple},
};

macro_rules! changes {
    ($name:ident of $whole:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Serialize, Deserialize)]
        pub struct $name {
            /// Nanoseconds since the one before, or the moment itself for the first.
            ns: i64,
            $(
                #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
                $field: Option<$type>,
            )*
        }

        impl $name {
            pub fn between(last: Option<&$whole>, next: &$whole) -> Self {
                Self {
                    ns: next.time.0.wrapping_sub(last.map_or(0, |last| last.time.0)) as i64,
                    $($field: last.is_none_or(|last| last.$field != next.$field).then(|| Frozen::from_model(&next.$field)),)*
                }
            }

            /// The sum of no changes: each field that can be null is, and the others are absent.
            pub fn none() -> Self {
                Self { ns: 0, $($field: Deserialize::deserialize(Value::Null).ok(),)* }
            }

            pub fn add(&mut self, next: Self) {
                self.ns = self.ns.wrapping_add(next.ns);
                $(if next.$field.is_some() {
                    self.$field = next.$field;
                })*
            }

            /// A field whose value this release does not know is absent until it changes again.
            pub fn add_known(&mut self, mut next: Value) -> serde_json::Result<()> {
                $(if let Some(value) = next.get(stringify!($field))
                    && <$type>::deserialize(value).is_err_and(|error| is_unknown_value(&error))
                {
                    self.$field = None;
                    next.as_object_mut().map(|fields| fields.remove(stringify!($field)));
                })*
                Self::deserialize(next).map(|next| self.add(next))
            }

            pub fn time(&self) -> Moment {
                Moment(self.ns as u64)
            }

            /// Fails with the name of a field that is absent.
            pub fn whole(&self) -> Result<$whole, &'static str> {
                Ok($whole { time: self.time(), $($field: self.$field.clone().ok_or(stringify!($field))?.into_model(),)* })
            }
        }
    };
}

changes!(PacketChanges of PacketEvent {
    place: Place,
    namespace: Option<Namespace>,
    buffer: u64,
    sequence: u32,
    packet: Packet,
    tuple: Tuple,
    tunnel: Option<Tunnel>,
    origin: Option<Tuple>,
    conntrack: Conntrack,
    input: Option<Device>,
    output: Option<Device>,
    mark: Mark,
    selected: Selected,
    listener: Option<SocketId>,
    server: Option<Address>,
    mss: Option<u16>,
    udp: Option<Udp>,
    headers: Base64,
});

changes!(HitChanges of RuleHit {
    packet: TracedPacket,
    table: TableId,
    base_chain: SmolStr,
    chain: SmolStr,
    handle: Option<u64>,
    verdict: Verdict,
});

/// A null is a change to nothing, whereas serde would take it for an absent field.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Clone, Debug)]
pub struct Base64(Bytes);

impl Frozen for Base64 {
    type Model = Bytes;

    fn from_model(bytes: &Bytes) -> Self {
        Self(bytes.clone())
    }

    fn into_model(self) -> Bytes {
        self.0
    }
}

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &BASE64_STANDARD))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Self(Bytes::new()))
    }
}

impl Visitor<'_> for Base64 {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(BASE64_STANDARD.decode(text).map_err(E::custom)?.into()))
    }
}
