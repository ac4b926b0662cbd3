//! An observation as what differs from the one before it. Most fields stay the same along a packet's
//! path, so this makes a recording several times smaller and quicker to read.

use base64::{display::Base64Display, prelude::*};
use bytes::Bytes;
use model::{
    event::{Conntrack, Device, Packet, PacketEvent, Place, RuleHit, TracedPacket, Tunnel, Verdict},
    facts::rules::TableId,
    net::{Address, Mark, Namespace, SocketId, Tuple},
    time::Moment,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use smol_str::SmolStr;

/// A field that older recordings lack has a default.
macro_rules! changes {
    ($name:ident of $whole:ident { $($field:ident: $type:ty $(= $default:expr)?,)* }) => {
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
                    $($field: last.is_none_or(|last| last.$field != next.$field).then(|| next.$field.clone().into()),)*
                }
            }

            /// Fails with the name of a field that neither has.
            pub fn apply(self, last: Option<&$whole>) -> Result<$whole, &'static str> {
                Ok($whole {
                    time: Moment(last.map_or(0, |last| last.time.0).wrapping_add_signed(self.ns)),
                    $($field: match self.$field {
                        Some(changed) => changed.into(),
                        None => last.map(|last| last.$field.clone())$(.or(Some($default)))?.ok_or(stringify!($field))?,
                    },)*
                })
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
    selected: bool,
    listener: Option<SocketId>,
    server: Option<Address> = None,
    mss: Option<u16>,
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

#[derive(Debug)]
pub struct Base64(Bytes);

impl From<Bytes> for Base64 {
    fn from(bytes: Bytes) -> Self {
        Self(bytes)
    }
}

impl From<Base64> for Bytes {
    fn from(encoded: Base64) -> Self {
        encoded.0
    }
}

impl Serialize for Base64 {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &BASE64_STANDARD))
    }
}

impl<'de> Deserialize<'de> for Base64 {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        Ok(Self(bytes.into()))
    }
}
