//! All that fetching asks of the machine, so that a test can stand in for it.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
};

use tokio::{
    net::TcpStream,
    sync::{OnceCell, Semaphore},
    task::spawn_blocking,
};
use tokio_rustls::rustls::RootCertStore;

/// A look-up holds a thread and cannot be cancelled, and prompts are tokenized on the same threads.
static LOOK_UPS: Semaphore = Semaphore::const_new(32);

pub trait Network: Sync {
    fn resolve(&self, name: &str, port: u16) -> impl Future<Output = io::Result<Vec<SocketAddr>>> + Send;
    fn connect(&self, address: SocketAddr) -> impl Future<Output = io::Result<TcpStream>> + Send;
    /// The authorities whose certificates are trusted.
    fn roots(&self) -> impl Future<Output = Arc<RootCertStore>> + Send;
}

#[derive(Default)]
pub struct System {
    /// Read at the first use, which keeps the start quick.
    roots: OnceCell<Arc<RootCertStore>>,
}

impl Network for System {
    async fn resolve(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let (name, turn) = (name.to_owned(), LOOK_UPS.acquire().await);
        let look_up = move || {
            let _turn = turn;
            (name, port).to_socket_addrs().map(Vec::from_iter)
        };
        spawn_blocking(look_up).await?
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(address).await
    }

    async fn roots(&self) -> Arc<RootCertStore> {
        let read = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                tracing::warn!("No https URL can be fetched: install ca-certificates, or set SSL_CERT_FILE");
            }
            Arc::new(roots)
        };
        let roots = self.roots.get_or_init(|| async move { spawn_blocking(read).await.expect("it does not panic") });
        roots.await.clone()
    }
}
