//! What is to be reached, as it is typed.

use std::{net::SocketAddr, str::FromStr};

use smol_str::SmolStr;

use crate::names::{Kind, Name};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// The port is a number or a name.
    Service(Name, Option<SmolStr>),
    Pod(Name, Option<SmolStr>),
    Host(String, u16),
    /// The servers in the source's `resolv.conf`.
    Dns,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "expected svc/NAME[:PORT], pod/NAME[:PORT] or HOST:PORT";
        if let Some(address) = text.parse::<SocketAddr>().ok().filter(|address| address.port() != 0) {
            return Ok(Self::Host(address.ip().to_canonical().to_string(), address.port()));
        }
        let (object, port) = text.split_once(':').map_or((text, None), |(object, port)| (object, Some(port)));
        let mut name: Name = object.parse().map_err(|_| FORMS)?;
        if port.is_some_and(|port| {
            port.is_empty() || !port.chars().all(|next| next.is_ascii_alphanumeric() || next == '-')
        }) {
            return Err(FORMS.into());
        }
        let number = port.filter(|port| port.chars().all(|next| next.is_ascii_digit()));
        let number =
            number.map(|digits| digits.parse().ok().filter(|it| *it != 0).ok_or("expected a port from 1 to 65535"));
        match (name.kind, number.transpose()?) {
            (None, Some(port)) if name.namespace.is_none() && object.len() < 254 => Ok(Self::Host(object.into(), port)),
            (Some(Kind::Pod), _) => Ok(Self::Pod(name, port.map(Into::into))),
            (None | Some(Kind::Service), _) => {
                // A Service's name has no dot, so what follows one is its namespace.
                if let (None, [own, namespace]) =
                    (&name.namespace, &name.name.clone().split('.').collect::<Vec<_>>()[..])
                {
                    (name.name, name.namespace) = ((*own).into(), Some((*namespace).into()));
                }
                if name.name.contains('.') { Err(FORMS.into()) } else { Ok(Self::Service(name, port.map(Into::into))) }
            }
            _ => Err(FORMS.into()),
        }
    }
}
