#!/bin/sh
# Runs an S3 server on loopback, with its data in a folder:  configs/seaweedfs.sh FOLDER [FLAGS]
# Its one user has the key in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
set -eu
: "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?}"
folder=${1:?Name a folder}
shift
mkdir -p -m 700 "$folder"
exec weed server -dir="$folder" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none \
  -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 -volume.preStopSeconds=0 \
  -s3 -s3.port.iceberg=0 "$@"
