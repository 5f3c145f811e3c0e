//! The settings that say who gets in, and which of their combinations may start.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use apogee_broker::AccessConfig;
use apogee_broker::units::{MIB, number, size};
use apogee_common::access::{Password, check_user};
use apogee_common::net::{Budget, ClusterSecret, Door, NodeTls, TlsFiles, random};

use super::listen::Listener;
use super::settings::{boolean, one_of};
use crate::secrets;

/// Within the data directory of a lone broker that was given none.
const SECRET_FILE: &str = "cluster.secret";

#[derive(Debug, Default)]
pub struct Security {
    pub authentication: Option<bool>,
    pub authorization: Option<bool>,
    admin: Option<String>,
    admin_password: Option<Password>,
    secret: Option<ClusterSecret>,
    allows_anonymous: bool,
    tls: TlsFiles,
    needs_tls: Option<bool>,
    needs_client_certs: bool,
    memory_budget: Option<usize>,
    max_connections: Option<usize>,
}

impl Security {
    /// Returns whether it is one of these settings.
    pub fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        match key {
            "authentication" => self.authentication = Some(boolean(value)?),
            "authorization" => self.authorization = Some(boolean(value)?),
            "admin" => {
                self.admin = Some(check_user(value).map(|()| value.into()).map_err(anyhow::Error::msg)?)
            }
            "admin_password" => {
                self.admin_password.insert(Password(value.into())).check().map_err(anyhow::Error::msg)?
            }
            "admin_password_file" => self.admin_password = Some(secrets::password(value.as_ref())?),
            "cluster_secret" => self.secret = Some(ClusterSecret::parse(value).map_err(anyhow::Error::msg)?),
            "cluster_secret_file" => self.secret = Some(secrets::cluster_secret(value.as_ref())?),
            "allow_anonymous" => self.allows_anonymous = boolean(value)?,
            "tls_cert" => self.tls.cert = Some(value.into()),
            "tls_key" => self.tls.key = Some(value.into()),
            "tls_ca" => self.tls.ca = Some(value.into()),
            "tls_mode" => self.needs_tls = Some(one_of(value, [("required", true), ("optional", false)])?),
            "tls_client_certs" => self.needs_client_certs = boolean(value)?,
            "memory_budget" => self.memory_budget = Some(size(value, 32 * MIB..=1 << 40)? as usize),
            "max_connections" => self.max_connections = Some(number(value, 16..=10_000_000)? as usize),
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// A broker that has made its own secret has users, and goes on requiring a login unless it is told not to.
    pub fn recall(&mut self, data_dir: &Path) {
        self.authentication = self.authentication.or(data_dir.join(SECRET_FILE).exists().then_some(true));
    }

    /// Nor does a log that has users open to everyone just because its secret was left behind.
    pub fn check_users(&self, has_users: bool) -> Result<()> {
        ensure!(
            !has_users || self.authenticates() || self.authentication.is_some(),
            "this log has users, but the cluster secret that opens their passwords is missing; give it as \
             --cluster-secret-file. To let anyone do anything instead, add --authentication false"
        );
        Ok(())
    }

    /// The flag with which a client trusts this node.
    pub fn trust_flag(&self) -> String {
        self.tls.ca.as_ref().map_or("--tls".into(), |ca| format!("--tls-ca {}", ca.display()))
    }

    /// It is on as soon as anything is given that only it needs.
    pub fn authenticates(&self) -> bool {
        self.authentication.unwrap_or(self.admin.is_some() || self.secret.is_some())
    }

    pub fn access(&self) -> Result<AccessConfig> {
        let (authenticates, authorizes) =
            (self.authenticates(), self.authorization.unwrap_or(self.authenticates()));
        ensure!(
            authenticates || !authorizes,
            "`authorization` is on and `authentication` is off, so anyone could claim to be any user; turn both on"
        );
        let first_admin = match (self.admin.clone(), self.admin_password.clone()) {
            (Some(name), Some(password)) => Some((name, password)),
            (None, None) => None,
            (Some(name), None) => {
                bail!(
                    "the admin `{name}` needs a password: set APOGEE_ADMIN_PASSWORD, or give --admin-password-file"
                )
            }
            (None, Some(_)) => bail!("there is an admin's password, but no name; give --admin NAME"),
        };
        Ok(AccessConfig { authenticates, authorizes, first_admin })
    }

    /// A node that is a whole cluster makes its own secret, in `own_dir`, if it needs one.
    pub fn door(&self, own_dir: Option<&Path>) -> Result<Arc<Door>> {
        let secret = match (&self.secret, own_dir) {
            (None, Some(dir)) if self.authenticates() => Some(own_secret(&dir.join(SECRET_FILE))?),
            (None, None) if self.authenticates() => bail!(
                "with authentication, all nodes of a cluster need the same secret: make it once with `openssl rand -hex 32 > \
                 cluster.secret`, and give each --cluster-secret-file cluster.secret"
            ),
            (given, _) => given.clone(),
        };
        let has_cert = self.tls.cert.is_some() || self.tls.key.is_some();
        let needs_tls = self.needs_tls.unwrap_or(has_cert);
        ensure!(
            has_cert || !needs_tls && !self.needs_client_certs && self.tls.ca.is_none(),
            "the other TLS settings need this node's certificate; give --tls-cert and --tls-key"
        );
        ensure!(
            needs_tls || !self.needs_client_certs,
            "`tls_client_certs` keeps nobody out while `tls_mode` is optional; drop one of them"
        );
        let tls =
            if has_cert { NodeTls::load(self.tls.clone(), self.needs_client_certs)? } else { throwaway()? };
        let budget = Budget::new(
            self.memory_budget.unwrap_or(Budget::DEFAULT_BYTES),
            self.max_connections.unwrap_or(Budget::DEFAULT_CONNECTIONS),
        );
        Ok(Arc::new(Door { tls: Some(tls), needs_tls, secret, budget: budget.into() }))
    }

    /// `is_alone` if the process is a whole cluster.
    pub fn check_exposure<'a>(
        &self,
        listeners: impl IntoIterator<Item = &'a Listener>,
        is_alone: bool,
    ) -> Result<()> {
        let Some(Listener { address, .. }) = listeners.into_iter().find(|it| !it.address.ip().is_loopback())
        else {
            return Ok(());
        };
        let remedy = match is_alone {
            true => {
                "To make the first admin, and require a login of everyone, start it like this:\n  \
                     APOGEE_ADMIN_PASSWORD=... apogee serve --admin admin ..."
            }
            false => {
                "Give every node the same --cluster-secret-file, and make the first admin by starting a broker like this:\n  \
                      APOGEE_ADMIN_PASSWORD=... apogee broker --cluster-secret-file cluster.secret --admin admin ..."
            }
        };
        match (self.authenticates(), self.allows_anonymous) {
            (false, false) => bail!(
                "{address} is beyond loopback, and with no authentication anyone who can connect can do anything.\n{remedy}\n\
                 On a network that you trust, add --allow-anonymous instead."
            ),
            (false, true) => tracing::warn!(
                "listening beyond loopback with no authentication: anyone who can connect can do anything"
            ),
            (true, _) if !self.needs_tls.unwrap_or(self.tls.cert.is_some()) => {
                tracing::warn!(
                    "TLS is not required: whoever can watch the network can read messages, and pass for their sender"
                )
            }
            (true, _) => {}
        }
        Ok(())
    }
}

/// RocketMQ's gRPC clients for Java and Go speak TLS by default, and take any certificate.
fn throwaway() -> Result<NodeTls> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()])?;
    Ok(NodeTls::throwaway(made.cert.der().to_vec(), made.signing_key.serialize_der())?)
}

/// It is durable before anything is sealed with it.
fn own_secret(path: &Path) -> Result<ClusterSecret> {
    let make = || {
        let (folder, draft) = (path.parent().expect("it was joined"), path.with_extension("new"));
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        writeln!(file, "{}", String::from_iter(random::<32>().iter().map(|byte| format!("{byte:02x}"))))?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(folder)?.sync_all()
    };
    if !path.try_exists()? {
        make().with_context(|| anyhow!("cannot make {}", path.display()))?;
    }
    secrets::cluster_secret(path)
}
