//! Just enough gRPC for CRI and etcd, with messages declared by hand so that building needs no protoc.

use nodeagent_proto::{Context, Problem, Result};
use prost::Message;
use tonic::{Request, Streaming, client::Grpc, codegen::http::uri::PathAndQuery, transport::Channel};
use tonic_prost::ProstCodec;

#[derive(Clone, PartialEq, Message)]
pub struct Empty {}

pub fn explain(method: &str, status: &tonic::Status) -> Problem {
    Problem::failed(format!("{}: {}", method.rsplit('/').next().unwrap_or(method), status.message()))
}

/// A unary call is a stream of one message, so this serves both kinds.
pub async fn stream<Reply: Message + Default + 'static>(
    channel: Channel,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Streaming<Reply>> {
    let mut client = Grpc::new(channel).max_decoding_message_size(64 << 20);
    client.ready().await.context("connecting")?;
    let path = PathAndQuery::from_static(method);
    let reply = client.server_streaming(Request::new(request), path, ProstCodec::default()).await;
    reply.map(tonic::Response::into_inner).map_err(|status| explain(method, &status))
}

pub async fn call<Reply: Message + Default + 'static>(
    channel: Channel,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Reply> {
    let reply = stream(channel, method, request).await?.message().await.map_err(|status| explain(method, &status))?;
    reply.ok_or_else(|| Problem::failed(format!("{method} sent no reply")))
}
