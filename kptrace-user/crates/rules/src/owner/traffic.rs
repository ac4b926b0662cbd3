//! What a fix lets pass, and the fix.

use ipnet::IpNet;
use model::{
    net::{Address, Protocol},
    report::Fix,
    text,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Traffic {
    /// Of any client, to one port.
    Connection(Connection),
    /// All that a node forwards for a cluster: to and from the pods, and what it translates for Services.
    Cluster {
        pods: Option<IpNet>,
        has_services: bool,
    },
    Tunnel(Tunnel),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub protocol: Protocol,
    /// What the client asks for. Its address is unspecified if that is not known.
    pub asked: Address,
    /// The server, as the rule sees it.
    pub server: Address,
    /// The pod network, if the server is in it.
    pub pods: Option<IpNet>,
    pub is_reply: bool,
    pub is_tracked: bool,
    pub is_translated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    pub protocol: u8,
    /// `None` for IPIP.
    pub port: Option<u16>,
    /// Where the other nodes are.
    pub peers: Vec<IpNet>,
    pub is_outgoing: bool,
}

impl std::fmt::Display for Traffic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Connection(Connection { protocol, asked, .. }) => {
                write!(f, "{} port {}", protocol.name(), asked.port)
            }
            Self::Cluster { pods: Some(pods), .. } => write!(f, "forwarded traffic to and from the pods ({pods})"),
            Self::Cluster { pods: None, .. } => f.write_str("forwarded traffic to Services"),
            Self::Tunnel(Tunnel { port, peers, is_outgoing, .. }) => {
                let what = port.map_or("IPIP".into(), |port| format!("UDP port {port}"));
                write!(f, "{what} {} the other nodes ({})", if *is_outgoing { "to" } else { "from" }, text::list(peers))
            }
        }
    }
}

/// How to let some traffic pass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opening {
    pub advice: String,
    /// Each with its undo.
    pub commands: Vec<(String, String)>,
    pub persistence: &'static str,
}

impl Opening {
    pub fn advice(advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..Self::default() }
    }
}

impl From<Opening> for Fix {
    fn from(Opening { advice, commands, persistence }: Opening) -> Self {
        let (commands, mut undos): (Vec<_>, Vec<_>) = commands.into_iter().unzip();
        undos.reverse();
        match commands.is_empty() {
            true => Self::new(advice),
            false => Self::new(advice).command(commands.join(" && "), undos.join(" && ")).lasting(persistence),
        }
    }
}
