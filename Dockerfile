FROM python:3.11.13-slim-bookworm

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY throttlewatch throttlewatch
RUN pip install --no-cache-dir --constraint constraints.txt '.[server,gate,redis,postgres,msk]' \
    && useradd --create-home --uid 10001 throttlewatch \
    && install -d -o throttlewatch -m 0700 /data

USER throttlewatch
WORKDIR /home/throttlewatch
ENV THROTTLEWATCH_DATA=/data XDG_STATE_HOME=/data
VOLUME /data
EXPOSE 8429
ENTRYPOINT ["throttlewatch"]
CMD ["serve", "--host", "0.0.0.0"]
