//! How one side opens its connections, and who it says that it is.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;

use super::{ClientTls, ClusterSecret, Origin, Share, Socket, invalid, membership};
use crate::remoting::Signer;

/// The default is a stranger's, without TLS.
#[derive(Clone, Default)]
pub struct Dialer {
    pub tls: Option<ClientTls>,
    pub secret: Option<ClusterSecret>,
    /// The other side is to take the connection for that client's, and not for a node's.
    pub on_behalf_of: Option<Origin>,
    /// For the requests of a [`Connection`](crate::remoting::Connection).
    pub signer: Option<Arc<Signer>>,
}

impl std::fmt::Debug for Dialer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dialer").finish_non_exhaustive()
    }
}

impl Dialer {
    pub fn relaying(&self, origin: Origin) -> Self {
        Self { on_behalf_of: Some(Origin { is_relayed: true, ..origin }), ..self.clone() }
    }

    /// A host name is resolved anew each time. It has no time limit.
    pub async fn dial(&self, address: &str) -> io::Result<Socket> {
        #[cfg(feature = "simulation")]
        if let Some(dialled) = crate::machine::simulated::with(|machine| machine.dial(address)) {
            return dialled.map(Socket::simulated);
        }
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut socket = match &self.tls {
            None => Socket::plain(stream, Share::default()),
            Some(tls) => {
                let host =
                    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
                let name = ServerName::try_from(host.to_owned()).map_err(invalid)?;
                let shaken = Box::pin(tls.connector().connect(name, stream)).await;
                Socket::tls(shaken.map_err(tls_failure)?, Share::default())
            }
        };
        if self.secret.is_some() || self.on_behalf_of.is_some() {
            Box::pin(membership::prove(&mut socket, self.secret.as_ref(), self.on_behalf_of)).await?;
        }
        Ok(socket)
    }
}

fn tls_failure(error: io::Error) -> io::Error {
    // What `openssl req -x509` makes by default.
    let text = error.to_string().replace(
        "Other(OtherError(CaUsedAsEndEntity))",
        "it is an authority's, and a server needs one with `basicConstraints=CA:FALSE`",
    );
    invalid(format_args!("TLS failed: {text}"))
}
