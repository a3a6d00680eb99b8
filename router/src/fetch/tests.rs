//! Every connection ends at the test's own server on loopback, whatever address the fetcher asks for.

use std::{future::pending, net::Ipv4Addr, sync::Mutex};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{RootCertStore, ServerConfig, pki_types::PrivatePkcs8KeyDer},
};

use super::*;

const MAX_BYTES: usize = 1000;
const PUBLIC: &str = "11.22.33.44";
const NOT_PUBLIC: &str = "unknown or not a public host";
const TLS_HANDSHAKE: u8 = 0x16;

struct Internet {
    server: SocketAddr,
    roots: Arc<RootCertStore>,
    look_ups: Mutex<usize>,
    /// Where the fetcher has asked to be connected.
    asked: Mutex<Vec<String>>,
}

impl Network for Internet {
    async fn resolve(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut look_ups = self.look_ups.lock().unwrap();
        *look_ups += 1;
        let addresses: &[&str] = match name {
            "public.test" | "other.test" | "uncertified.test" => &[PUBLIC],
            "rebinding.test" if *look_ups == 1 => &[PUBLIC],
            "private.test" | "rebinding.test" => &["10.0.0.7"],
            "mixed.test" => &[PUBLIC, "10.0.0.7"],
            "mapped.test" => &["::ffff:10.0.0.7"],
            "half-down.test" => &["2a00::1", PUBLIC],
            // The system's resolver reads these as addresses.
            "2130706433" | "0x7f.1" => &["127.0.0.1"],
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        Ok(addresses.iter().map(|address| SocketAddr::new(address.parse().unwrap(), port)).collect())
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.asked.lock().unwrap().push(address.to_string());
        if address.is_ipv6() { pending().await } else { TcpStream::connect(self.server).await }
    }

    async fn roots(&self) -> Arc<RootCertStore> {
        self.roots.clone()
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let target = head.split(' ').nth(1).unwrap_or_default();
    let whole = |body: &str| format!("200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let reply = match target.split_once('?').unwrap_or((target, "")) {
        ("/file", _) => whole("picture"),
        ("/head", _) => whole(&head),
        ("/bytes", count) => whole(&"x".repeat(count.parse().unwrap())),
        ("/to", reference) => format!("302 Found\r\nLocation: {reference}\r\nContent-Length: 0\r\n\r\n"),
        ("/huge", _) => "200 OK\r\nContent-Length: 9999999999\r\n\r\n".to_owned(),
        ("/short" | "/stalled", _) => "200 OK\r\nContent-Length: 9\r\n\r\npic".to_owned(),
        ("/endless", _) => "200 OK\r\n\r\n".to_owned(),
        _ => "404 Secret\r\nContent-Length: 6\r\n\r\nSecret".to_owned(),
    };
    stream.write_all(format!("HTTP/1.1 {reply}").as_bytes()).await?;
    stream.flush().await?;
    match target {
        "/endless" => loop {
            stream.write_all(&[0; 100]).await?;
        },
        "/huge" | "/stalled" => pending().await,
        _ => stream.shutdown().await,
    }
}

async fn fetcher(listed: &[&str]) -> Fetcher<Internet> {
    let names = ["public.test", "other.test", "private.test", "rebinding.test", "half-down.test", PUBLIC];
    let identity = rcgen::generate_simple_self_signed(names.map(String::from)).unwrap();
    let (certificate, key) = (identity.cert.der(), PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()));
    #[allow(deprecated, reason = "as for the client")]
    let config = ServerConfig::builder().with_no_client_auth();
    let tls = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![certificate.clone()], key.into()).unwrap()));
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let server = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (tls, mut first) = (tls.clone(), [0]);
            tokio::spawn(async move {
                stream.peek(&mut first).await?;
                if first == [TLS_HANDSHAKE] { answer(tls.accept(stream).await?).await } else { answer(stream).await }
            });
        }
    });
    let flags = Images {
        allowed_image_hosts: listed.iter().map(|host| HostPattern::parse(host).unwrap()).collect(),
        max_image_bytes: MAX_BYTES as u32,
        image_fetch_timeout: 60,
        ..Images::default()
    };
    Fetcher::new(&flags, Internet { server, roots: roots.into(), look_ups: 0.into(), asked: Mutex::default() })
}

impl Fetcher<Internet> {
    async fn text(&self, url: &str) -> Result<String, String> {
        match self.fetch(url, &|_| Ok::<_, ()>(())).await {
            Ok(file) => Ok(String::from_utf8(file).unwrap()),
            Err(FetchError::Unusable(problem)) => Err(problem),
            Err(FetchError::NoRoom(())) => unreachable!(),
        }
    }

    async fn assert_refuses(&self, url: &str, why: &str) {
        let outcome = self.text(url).await;
        assert!(outcome.as_ref().is_err_and(|problem| problem.contains(why)), "{url}: {outcome:?}");
    }

    /// Since the last call.
    fn connections(&self) -> Vec<String> {
        std::mem::take(&mut self.network.asked.lock().unwrap())
    }
}

#[tokio::test]
async fn a_public_url_is_fetched_as_people_write_it() {
    let fetcher = fetcher(&[]).await;
    let head = fetcher.text(" HTTPS://public.test:8443/head?a b=é%20#top\n").await.unwrap();
    assert!(head.starts_with("GET /head?a%20b=%C3%A9%20 HTTP/1.1\r\nhost: public.test:8443\r\n"), "{head}");
    assert_eq!(fetcher.connections(), [format!("{PUBLIC}:8443")]);
    for host in [PUBLIC, "half-down.test"] {
        assert_eq!(fetcher.text(&format!("https://{host}/file")).await.unwrap(), "picture");
    }
    fetcher.assert_refuses("https://uncertified.test/file", "certificate").await;
    let problem = fetcher.text("https://public.test/absent").await.unwrap_err();
    assert_eq!(problem, "cannot be fetched: its server answers 404 Not Found");
}

#[tokio::test]
async fn no_spelling_of_a_private_host_is_connected_to_at_first_or_after_a_redirect() {
    let fetcher = fetcher(&[]).await;
    let names = "private.test mixed.test mapped.test absent.test 2130706433 0x7f.1 127.0.0.1 10.0.0.7 169.254.0.7 \
                 0.0.0.0 [::1] [::] [::ffff:127.0.0.1] [::ffff:a00:7] [::a00:7] [64:ff9b::a00:7] [2002:a00:7::] [fd00::7]";
    let urls = names.split(' ').map(|host| (format!("https://{host}/file"), NOT_PUBLIC)).chain([
        ("http://public.test/file".to_owned(), "only https"),
        ("https://public.test@private.test/file".to_owned(), "password"),
        ("ftp://public.test/file".to_owned(), "neither"),
        ("file:///picture.png".to_owned(), "neither"),
    ]);
    for (url, why) in urls {
        fetcher.assert_refuses(&url, why).await;
        assert!(fetcher.connections().is_empty(), "{url}");
        fetcher.assert_refuses(&format!("https://public.test/to?{url}"), why).await;
        assert_eq!(fetcher.connections(), [format!("{PUBLIC}:443")], "{url}");
    }
}

#[tokio::test]
async fn a_name_cannot_change_its_address_after_the_check() {
    let fetcher = fetcher(&[]).await;
    fetcher.assert_refuses("https://rebinding.test/to?/file", NOT_PUBLIC).await;
    assert_eq!(fetcher.connections(), [format!("{PUBLIC}:443")]);
}

#[tokio::test]
async fn five_redirects_are_followed() {
    let fetcher = fetcher(&[]).await;
    let rest = "/to?https://other.test/to?//public.test/to?a/../to?./to?/file";
    assert_eq!(fetcher.text(&format!("https://public.test{rest}")).await.unwrap(), "picture");
    fetcher.assert_refuses(&format!("https://public.test/to?{rest}"), "more than 5 times").await;
}

#[tokio::test]
async fn the_operators_list_opens_only_the_hosts_and_ports_that_it_names() {
    let fetcher = fetcher(&["private.test", "10.0.0.8:9000"]).await;
    for url in ["https://private.test/file", "http://private.test:81/file", "http://10.0.0.8:9000/file"] {
        assert_eq!(fetcher.text(url).await.unwrap(), "picture");
    }
    fetcher.assert_refuses("https://10.0.0.7/file", NOT_PUBLIC).await;
    fetcher.assert_refuses("http://10.0.0.8:9000/to?https://10.0.0.8:9001/file", NOT_PUBLIC).await;
    assert_eq!(fetcher.connections(), ["10.0.0.7:443", "10.0.0.7:81", "10.0.0.8:9000", "10.0.0.8:9000"]);
}

#[tokio::test]
async fn a_file_is_bounded_in_size_memory_and_time() {
    let mut fetcher = fetcher(&[]).await;
    assert_eq!(fetcher.text("https://public.test/bytes?1000").await.unwrap().len(), MAX_BYTES);
    for path in ["bytes?1001", "huge", "endless"] {
        fetcher.assert_refuses(&format!("https://public.test/{path}"), "more than 1000 bytes").await;
    }
    fetcher.assert_refuses("https://public.test/short", "cannot be fetched").await;
    assert_eq!(fetcher.fetch("https://public.test/file", &|_| Err("full")).await, Err(FetchError::NoRoom("full")));
    fetcher.timeout = Duration::from_millis(100);
    fetcher.assert_refuses("https://public.test/stalled", "did not arrive within 100ms").await;
    fetcher.timeout = Duration::ZERO;
    fetcher.connections();
    fetcher.assert_refuses("https://public.test/file", "fetches none").await;
    assert!(fetcher.connections().is_empty());
}

#[test]
fn the_private_networks_end_where_the_registry_says() {
    let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 192.169.0.0 198.20.0.0 \
                  223.255.255.255 2001:200:: 2a00::1 ::ffff:11.0.0.0 64:ff9b::b00:0";
    let special = "0.0.0.1 10.255.255.255 100.64.0.0 100.127.255.255 127.9.9.9 169.254.0.0 172.16.0.0 172.31.255.255 \
                   192.0.0.8 192.168.255.255 198.19.255.255 224.0.0.1 255.255.255.255 fe80::7 fec0::7 fc00::7 ff02::1 \
                   2001::7 2001:db8::7 64:ff9b:1::b00:0 ::ffff:0:a00:7 100::7";
    for (addresses, is_public) in [(public, true), (special, false)] {
        for address in addresses.split(' ') {
            assert_eq!(address::is_public(address.parse().unwrap()), is_public, "{address}");
        }
    }
}
