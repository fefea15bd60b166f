//! A service that does nothing, but under the name containerd.exe speaks CRI on its pipe: it is ready, with no pod.

use std::{convert::Infallible, ffi::OsString, sync::mpsc, time::Duration};

use axum::{
    body::Bytes,
    http::{HeaderMap, Request, Response},
};
use http_body_util::{BodyExt, Full};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::windows::named_pipe::ServerOptions;
use windows_service::{
    define_windows_service,
    service::{ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceState, ServiceStatus, ServiceType},
    service_control_handler::{self, ServiceControlHandlerResult},
    service_dispatcher,
};

use crate::programs::record;

/// A protobuf field of under 128 bytes.
fn field(number: u8, content: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, content.len() as u8], content].concat()
}

fn answer(method: &str) -> Bytes {
    let holds = |condition: &str| field(1, &[field(1, condition.as_bytes()), vec![2 << 3, 1]].concat());
    let message = match method.rsplit('/').next() {
        Some("Version") => [field(2, b"containerd"), field(3, b"v1.7.24")].concat(),
        Some("Status") => [
            field(1, &[holds("RuntimeReady"), holds("NetworkReady")].concat()),
            field(2, &[field(1, b"config"), field(2, br#"{"sandboxImage": "pause:windows"}"#)].concat()),
        ]
        .concat(),
        _ => Vec::new(),
    };
    [&[0, 0, 0, 0, message.len() as u8], &message[..]].concat().into()
}

#[tokio::main(flavor = "current_thread")]
async fn serve_cri() {
    let instance = || ServerOptions::new().create(r"\\.\pipe\containerd-containerd").unwrap();
    let reply = async |request: Request<hyper::body::Incoming>| {
        let ok = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = Full::new(answer(request.uri().path())).with_trailers(async { Some(Ok(ok)) });
        request.into_body().collect().await.unwrap();
        Ok::<_, Infallible>(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
    };
    let mut next = instance();
    loop {
        let _ = next.connect().await;
        let pipe = TokioIo::new(std::mem::replace(&mut next, instance()));
        tokio::spawn(http2::Builder::new(TokioExecutor::new()).serve_connection(pipe, service_fn(reply)));
    }
}

define_windows_service!(entry_point, serve);

fn serve(arguments: Vec<OsString>) {
    let (name, (stop, stopped)) = (arguments[0].to_string_lossy(), mpsc::channel());
    let on_control = move |control| {
        if control == ServiceControl::Stop {
            stop.send(()).unwrap();
        }
        ServiceControlHandlerResult::NoError
    };
    let handle = service_control_handler::register(&*name, on_control).unwrap();
    let report = |current_state| {
        record(&format!("{name} {current_state:?}"));
        handle.set_service_status(ServiceStatus {
            service_type: ServiceType::OWN_PROCESS,
            current_state,
            controls_accepted: ServiceControlAccept::STOP,
            exit_code: ServiceExitCode::NO_ERROR,
            checkpoint: 0,
            wait_hint: Duration::ZERO,
            process_id: None,
        })
    };
    if name == "containerd" {
        std::thread::spawn(serve_cri);
    }
    report(ServiceState::Running).unwrap();
    stopped.recv().unwrap();
    report(ServiceState::Stopped).unwrap();
    std::process::exit(0);
}

pub fn run_as_service() {
    service_dispatcher::start("", entry_point).unwrap();
}
