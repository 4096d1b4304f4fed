FROM python:3.14-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/runtab && /opt/runtab/bin/pip install --no-cache-dir -c constraints.txt '.[server]'

FROM python:3.14-slim
RUN useradd --uid 10001 --no-create-home runtab && install -d -o runtab -m 700 /data
COPY --from=build /opt/runtab /opt/runtab
ENV PATH=/opt/runtab/bin:$PATH RUNTAB_DATA_DIR=/data PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8740
CMD ["runtab", "serve", "--host", "0.0.0.0"]
